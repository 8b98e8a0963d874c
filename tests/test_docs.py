"""The documentation's code and the examples run."""

import functools
import pathlib
import re
import subprocess
import sys
import textwrap

import diffrax
import equinox as eqx
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import ctmem

ROOT = pathlib.Path(__file__).parents[1]


def code_in(text):
    blocks = re.findall(r"^ *```python\n(.*?)^ *```", text or "", re.DOTALL | re.MULTILINE)
    return "\n".join(map(textwrap.dedent, blocks))


PAGES = [
    p for p in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")] if code_in(p.read_text())
]
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in (ctmem, ctmem.forecast, ctmem.plot)
    for name, value in vars(module).items()
    if name in getattr(module, "__all__", [name]) and name[0] != "_" and callable(value)
}


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
@pytest.mark.slow
def test_pages(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    with jax.numpy_rank_promotion("allow"):
        exec(code_in(page.read_text()), {"__name__": "page"})


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"jnp": jax.numpy, "jr": jax.random, "np": np, "eqx": eqx, "__name__": "page"}
    modules = {
        module.__name__: module for module in (ctmem, diffrax, functools, jax, optax)
    }
    code = code_in(PUBLIC[name].__doc__)
    assert code, "A public name needs an example."
    exec(code, names | modules | {"pd": pd})


def test_every_public_name_is_in_the_reference():
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    assert set(re.findall(r"^::: (\S+)$", text, re.MULTILINE)) == set(PUBLIC)


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout


@pytest.mark.slow
def test_the_stack_example_beats_the_naive_forecasts(tmp_path):
    output = python("examples/co2.py", "--updates", 200, "--plot", tmp_path / "co2.png")
    errors = {name: float(e) for name, e in re.findall(r"  (\S.*?) +([\d.]+) ppm", output)}
    assert errors["ctmem Stack"] < min(errors["Last value"], errors["Seasonal naive"]) / 2
    assert (tmp_path / "co2.png").read_bytes().startswith(b"\x89PNG")


def test_the_fractional_example_finds_the_order():
    learned, true = map(float, re.findall(r"\d\.\d+", python("examples/fractional.py")))
    assert learned == pytest.approx(true, abs=0.01)


@pytest.mark.slow
def test_the_cyclic_example_learns_under_its_cap():
    numbers = re.findall(r"\d+\.\d+", python("examples/cyclic.py"))
    after, before, highest, cap = map(float, numbers[:4])
    assert after < before / 10
    assert 0 < highest <= cap


@pytest.mark.slow
def test_the_battery_example_improves_on_its_linear_fit():
    linear, trained = map(float, re.findall(r"([\d.]+) mV", python("examples/battery.py")))
    assert trained < min(linear / 3, 5)


def test_importing_loads_only_what_a_layer_needs():
    modules = python("-c", "import ctmem, sys; print(*sys.modules)").split()
    assert not {"pandas", "matplotlib", "diffrax", "optax", "scipy.linalg"} & set(modules)


def test_imports_run_down_the_list():
    rows = re.findall(
        r"^\| (`.*`) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
    )
    ranks = {name: k for k, row in enumerate(rows) for name in re.findall(r"`(\w+)", row)}
    for path in (ROOT / "ctmem").rglob("*.py"):
        parts = path.relative_to(ROOT / "ctmem").with_suffix("").parts
        if not parts[0].startswith("__"):
            found = re.findall(rf"from \.{{{len(parts)}}}(\w+)", path.read_text("utf-8"))
            assert all(ranks[name] >= ranks[parts[0]] for name in found), path
