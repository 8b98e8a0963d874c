import collections
import enum
import functools
import hashlib
import json
import os
import pathlib
import pickle
import subprocess
import sys
import tracemalloc
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
import safetensors.numpy

import ctmem

from . import plants
from .cases import CASES, Coupled
from .helpers import assert_close, assert_equal, random_rows
from .stored import FOLDER, MODELS, outputs

KEY = jr.key(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_a_model_comes_back_the_same(path, name):
    model = MODELS[name]()
    ctmem.save(path, model)
    loaded = ctmem.load(path)
    if name == "dmdc-fit":
        model, loaded = vars(model), vars(loaded)
    if name.startswith("forecaster"):
        assert_equal(outputs(loaded), outputs(model))
    else:
        assert eqx.tree_equal(loaded, model, typematch=True)


@pytest.mark.parametrize(
    "file",
    sorted(FOLDER.glob("*/*.safetensors")),
    ids=lambda f: f"{f.parent.name}-{f.stem}",
)
def test_the_files_of_every_format_give_their_outputs(file):
    expected = np.loadtxt(file.with_suffix(".txt"))
    assert_close(np.ravel(outputs(ctmem.load(file))), expected, 1e-5)


def test_every_model_has_a_stored_file():
    assert {file.stem for file in max(FOLDER.iterdir()).glob("*.safetensors")} == set(
        MODELS
    )


def test_a_migrated_model_is_laid_out_as_a_new_one():
    old, new = ctmem.load(FOLDER / "1/spectral.safetensors"), MODELS["spectral"]()
    assert jax.tree.structure(old) == jax.tree.structure(new)
    assert_close(old, new, 1e-6)


def test_a_new_process_gives_the_same_bits(path):
    ctmem.save(path, model := MODELS["stack"]())
    loaded = f"tests.stored.outputs(ctmem.load({str(path)!r}))"
    code = f"import ctmem, tests.stored; print({loaded}.tobytes().hex())"
    root = pathlib.Path(__file__).parents[1]
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True)
    with jax.default_matmul_precision(None):  # as in that process
        assert printed.strip() == outputs(model).tobytes().hex()


def test_dtypes_are_kept_or_refused(path):
    ctmem.save(path, half := ctmem.FractionalMemory(2, 2, 4, dtype=jnp.bfloat16, key=KEY))
    assert eqx.tree_equal(ctmem.load(path), half, typematch=True)
    with jax.enable_x64(True):
        ctmem.save(path, wide := ctmem.Stack(2, 2, 4, width=2, key=KEY))
        assert eqx.tree_equal(ctmem.load(path), wide, typematch=True)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        ctmem.load(path)


def test_a_transposed_array_and_a_dictionary(path):
    tree = {
        "a.b": np.arange(6.0).reshape(2, 3).T,
        "a": {"b": np.float32(2), "c": [{3: 4}, None, "é", np.inf]},
    }
    ctmem.save(path, tree)
    assert eqx.tree_equal(ctmem.load(path), tree, typematch=True)


class Own(eqx.Module):
    plant: ctmem.DMDcMemory
    head: eqx.nn.MLP
    memory: ctmem.LinearMemory
    key: jax.Array
    gain: float = eqx.field(static=True)


def own(plant, seed, width=4):
    key = jr.key(seed)
    memory = ctmem.LinearMemory(Coupled(jr.normal(key, (2, 2)), 1.0 + seed), 1, 1, key=key)
    return Own(plant, eqx.nn.MLP(1, 1, width, 1, key=key), memory, key, float(seed))


def test_a_users_module_needs_a_skeleton_and_gets_every_setting(path):
    us = plants.noise(200, 1)
    model = own(ctmem.DMDcMemory.from_data(plants.run(us) + 5, us, 0.1, key=KEY), 1)
    ctmem.save(path, model)
    with pytest.raises(ValueError, match=r"Own at model.*`like`"):
        ctmem.load(path)
    blank = ctmem.DMDcMemory(1, 1, 4, key=KEY)
    assert eqx.tree_equal(ctmem.load(path, eqx.filter_eval_shape(own, blank, 2)), model)
    with pytest.raises(ValueError, match=r"model.head.layers\[0\].weight"):
        ctmem.load(path, own(blank, 2, width=5))
    with pytest.raises(ValueError, match="DMDcMemory"):
        ctmem.load(path, blank)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    ctmem.save(path, [1])
    path.chmod(0o600)
    ctmem.save(path, [2])
    assert path.stat().st_mode & 0o777 == 0o600

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ctmem.save(path, [3])
    assert ctmem.load(path) == [2] and list(path.parent.iterdir()) == [path]


def test_damaged_and_foreign_files(path):
    ctmem.save(path, CASES[0].make())
    whole = path.read_bytes()
    for contents, message in [
        (whole[:-5], "cut short"),
        (whole[:40], "cut short"),
        (b"", "cut short"),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
        (whole.replace(b"held", b"hold"), "damaged"),
        (whole.replace(b'"ctmem":"2"', b'"ctmem":"9"'), "format 9.*Upgrade"),
        (pickle.dumps(print), "not a ctmem model"),
        (safetensors.numpy.save({"a": np.ones(2)}), "not one from `ctmem.save`"),
    ]:
        path.write_bytes(contents)
        with pytest.raises(ValueError, match=message):
            ctmem.load(path)
    with pytest.raises(FileNotFoundError):
        ctmem.load(path.with_name("absent"))


@pytest.mark.parametrize(
    "text",
    [
        '{"kind": "this.s", "fields": {}}',
        '{"kind": "own", "class": "this.s", "fields": {}}',
        '{"kind": "ModePairs", "fields": {"__class__": 1}}',
        '{"kind": "dtype", "name": "(1000000000,)f8"}',
        '{"kind": "array", "name": "absent"}',
        '{"kind": "list", "items": [' * 5000 + "]}" * 5000,
        json.dumps(
            {
                "kind": "LayerNorm",
                "fields": {"weight": 1, "bias": 1, "shape": 10**9, "eps": 1},
            }
        ),
    ],
    ids=range(7),
)
def test_a_crafted_file_imports_nothing_and_allocates_little(path, text):
    checksum = hashlib.sha256(text.encode()).hexdigest()
    path.write_bytes(
        safetensors.numpy.save({}, {"ctmem": "1", "model": text, "sha256": checksum})
    )
    tracemalloc.start()
    with pytest.raises(ValueError, match=path.name):
        ctmem.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e7 and "this" not in sys.modules


def test_a_stream_resumes_from_a_saved_state(path):
    layer, (us, dt, _, _) = MODELS["fractional"](), random_rows(0, 5)
    state = layer.scan(us, dt)[1]
    ctmem.save(path, {"layer": layer, "state": state})
    loaded = ctmem.load(path)
    assert_equal(loaded["layer"](us, dt, loaded["state"]), layer(us, dt, state))


def test_ensembles_and_settings_of_other_types(path):
    Mode = enum.Enum("Mode", "A B")

    def tree(seed, mode, keys):
        ensemble = eqx.filter_vmap(lambda key: eqx.nn.Linear(2, 3, key=key))(
            jr.split(jr.key(seed))
        )
        named = collections.OrderedDict((k, jnp.full(2, ord(k) + seed)) for k in keys)
        return [
            ensemble,
            mode,
            seed * 1j,
            np.dtype("uint8"),
            named,
            functools.partial(jnp.add, jnp.full(2, seed)),
        ]

    ctmem.save(path, saved := tree(1, Mode.A, "ab"))
    loaded = ctmem.load(path, tree(2, Mode.B, "ba"))
    assert eqx.tree_equal(loaded[:4], saved[:4])
    assert_equal((dict(loaded[4]), loaded[5](0)), (dict(saved[4]), saved[5](0)))
    with pytest.raises(ValueError, match="would lose them"):
        ctmem.save(path, types.SimpleNamespace(weight=jnp.ones(2)))
