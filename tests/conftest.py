import os

import hypothesis
import jax
import jaxtyping
import matplotlib
import numpy as np
import pytest

import benchmarks  # noqa: F401  It mends the import hook that checks our shapes.

matplotlib.use("agg")
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="no slow tests, and quick compiling"
    )


def pytest_configure(config):
    if not config.getoption("quick"):
        return
    # Nearly all the time goes on compiling programs that run once, on tiny arrays.
    flags = ["--xla_gpu_autotune_level=0"]
    if "cuda" not in os.environ.get("JAX_PLATFORMS", ""):
        flags.append("--xla_backend_optimization_level=0")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    config.option.markexpr = "not slow"


@pytest.fixture(params=["float32", "float64"])
def dtype(request):
    """Each precision as users have it: float32 runs with 64 bits switched off."""
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture
def as_a_user():
    """Switches beartype off, so that bad input reaches the library's own checks."""
    jaxtyping.config.update("jaxtyping_disable", True)
    yield
    jaxtyping.config.update("jaxtyping_disable", False)


@pytest.fixture(autouse=True, scope="module")
def _release_programs():
    # Compiled programs hold memory maps, of which a process may have only so many.
    yield
    jax.clear_caches()
