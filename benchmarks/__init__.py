import jaxtyping

# Shapes are checked while a program is traced, so this costs nothing in an update.
jaxtyping.install_import_hook(
    ["benchmarks.runner", "benchmarks.studies", "benchmarks.tasks"], "beartype.beartype"
)
