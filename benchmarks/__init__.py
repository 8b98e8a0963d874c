import importlib.util

import jaxtyping
from jaxtyping import _import_hook

# The hook of jaxtyping 0.3.11 predates two of importlib's signatures.
_loader = _import_hook._JaxtypingLoader
_instrument = _loader.source_to_code
_loader.source_to_code = lambda self, data, path, *_, **options: _instrument(
    self, data, path, **options
)
_import_hook.cache_from_source = lambda path, _, **options: (  # pyright: ignore[reportPrivateImportUsage]
    importlib.util.cache_from_source(path, **options)
)

# Shapes are checked while a program is traced, so this costs nothing in an update.
jaxtyping.install_import_hook(
    ["benchmarks.runner", "benchmarks.studies", "benchmarks.tasks"], "beartype.beartype"
)
