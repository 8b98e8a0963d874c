"""The benchmark runner, its baselines and its data."""

import collections
import functools
import gzip
import hashlib
import http.server
import io
import json
import pathlib
import shutil
import threading
import zipfile

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import PIL.Image
import pytest
import scipy.signal

import ctmem
from benchmarks import download, listops
from benchmarks.__main__ import main
from benchmarks.runner import baselines, sizes
from benchmarks.runner.commands import run_cell
from benchmarks.runner.records import Record
from benchmarks.runner.study import Cell
from benchmarks.runner.tables import figure, tables
from benchmarks.runner.trial import Trial
from benchmarks.studies import STUDIES, cells_of
from benchmarks.tasks import logs, stored, synthetic

from .helpers import assert_close

ROOT = pathlib.Path(__file__).parents[1]
LABELLED = ROOT / "data/listops/test_d20s.tsv.gz"


@pytest.mark.parametrize(
    "study",
    [
        name if name == "targets" else pytest.param(name, marks=pytest.mark.slow)
        for name in STUDIES
        if name != "arena"
    ],
)
def test_the_smoke_preset_runs_and_is_reported(study, tmp_path, capsys):
    main(["run", study, "--preset", "smoke", "--results", str(tmp_path)])
    assert "parameters" in capsys.readouterr().out
    page = tmp_path / "studies/page.md"
    page.parent.mkdir()
    page.write_text(f"Before\n<!-- results {study} smoke -->old<!-- end -->\nAfter")
    main(["report", "--results", str(tmp_path), "--docs", str(tmp_path)])
    text = page.read_text()
    assert (
        text.startswith("Before") and text.endswith("After") and "old" not in text.split()
    )
    assert all(f"| {cell.row} |" in text for cell in cells_of(study, "smoke"))


def test_the_docs_hold_the_stored_results(tmp_path):
    shutil.copytree(ROOT / "docs/studies", tmp_path / "studies")
    main(["report", "--docs", str(tmp_path)])
    for page in (ROOT / "docs/studies").glob("*.md"):
        assert (tmp_path / "studies" / page.name).read_bytes() == page.read_bytes()
        assert "`cpu` preset has not been run" not in page.read_text("utf-8")


@pytest.mark.parametrize("preset", ["smoke", "cpu", "gpu"])
def test_cells_have_their_own_files(preset):
    for study in STUDIES.values():
        names = [cell.name for cell in study.cells(preset)]
        assert len(set(names)) == len(names)


def test_a_killed_run_resumes_and_divergence_is_recorded(tmp_path):
    made = []

    def prepare(folder, size):
        def run(seed, rate):
            made.append((seed, rate))
            if len(made) == 3:
                raise KeyboardInterrupt
            if rate == 3 or seed == 2:
                raise ctmem.DivergenceError("Too fast.")
            return {"validation_loss": 1 / rate, "test_loss": rate + seed, "odd": np.inf}

        return Trial({"parameters": size, "flops": 1}, run)

    cell = Cell("Task", "Model", functools.partial(prepare, size=1), rates=(1.0, 2.0, 3.0))
    with pytest.raises(KeyboardInterrupt):
        run_cell(cell, tmp_path, tmp_path)
    for _ in range(2):
        run_cell(cell, tmp_path, tmp_path)
    assert made == [(0, 1), (0, 2), (0, 3), (0, 3), (1, 2), (2, 2)]
    stored = json.loads((tmp_path / "task-model.json").read_text())
    assert stored["settings"]["trial"] == {"call": "prepare", "size": 1}
    assert {"seed", "commit", "versions", "hardware"} <= stored["runs"][0].keys()
    table = tables(
        [Record.read(tmp_path, cell)], {"a": figure("test_loss"), "b": figure("odd")}
    )
    assert table.endswith("| Model (2 of 5 runs diverged) | 2 | 2.5 ± 0.7 | not finite |")
    changed = Cell(
        "Task", "Model", functools.partial(prepare, size=2), rates=(1.0, 2.0, 3.0)
    )
    assert Record.read(tmp_path, changed).pending() == (0, 1)


def test_the_search_goes_on_past_a_best_rate_at_its_end(tmp_path):
    def prepare(folder):
        return Trial(
            {"parameters": 1, "flops": 1},
            lambda seed, rate: {"validation_loss": abs(rate - 7)},
        )

    run_cell(
        cell := Cell("Task", "Model", prepare, rates=(1.0, 2.0, 4.0)), tmp_path, tmp_path
    )
    record = Record.read(tmp_path, cell)
    assert list(record.search()) == [1, 2, 4, 8, 16] and record.values("rate") == [8] * 3


def test_flops_count_every_turn_of_a_loop():
    def run(matrix, us):
        return jax.lax.scan(lambda x, u: (x @ (matrix @ matrix) + u, None), us[0], us)[0]

    assert sizes.flops(run, jnp.ones((5, 5)), jnp.ones((7, 5))) == 7 * (2 * 25 + 5)


def test_sizes_are_matched_or_refused():
    size, hidden = sizes.matched(lambda size, hidden: size**2 * 100 + hidden * 10, 5000, 60)
    assert (size, hidden) == (7, 10)
    with pytest.raises(ValueError, match="3%"):
        sizes.matched(lambda size, hidden: 1000 * size * hidden, 1500, 1)


@pytest.mark.parametrize("count", [1, 30])
def test_s4d_is_its_recurrence(count):
    layer, us = baselines.S4D(2, 3, 100, jr.key(0)), jr.normal(jr.key(1), (30, 2))
    xs, rates = np.float64(us @ layer.encoder.weight.T), np.complex128(layer.rates())
    decays = np.exp(rates * np.exp(layer.log_step))
    gains = (layer.readout[0] + 1j * layer.readout[1]) * (decays - 1) / rates
    expected = np.array(xs * layer.skip)
    for (channel, _), decay in np.ndenumerate(decays):
        gain = [complex(gains[channel, _])]
        expected[:, channel] += (
            2 * scipy.signal.lfilter(gain, [1, -decay], xs[:, channel]).real
        )
    assert_close(layer(us, count), expected[-count:], 1e-5)


def example_of(task):
    return jax.device_get(task.example(0, jnp.array(3)))


def test_the_synthetic_tasks_can_be_solved_from_their_inputs():
    us, targets, *_ = example_of(synthetic.copy(ROOT, blanks=5))
    assert list(us[:10].argmax(1)) == list(targets) and not us[10:15].any()
    us, targets, *_ = example_of(synthetic.adding(ROOT, length=50))
    assert_close(np.sum(us[us[:, 1] > 0, 0] / 12**0.5 + 0.5), targets[0, 0], 1e-6)
    us, targets, *_ = example_of(synthetic.retrieval(ROOT, length=9))
    (row,) = np.flatnonzero(us[:, :8] @ us[-1, 16:])
    assert us[row, 8:16].argmax() == targets[0]
    us, targets, *_ = example_of(
        synthetic.sinusoids(ROOT, length=40, lags=(4, 8), rate=50.0)
    )
    assert abs(us[-401:-200].mean() - targets[-1, 0]) < 1e-3
    log = logs.copy(ROOT, rows=30)[1]
    assert np.array_equal(log.ys[10:15], log.us[:5]) and log.us[:5].all()


def test_listops_by_hand():
    cases = {
        "[MED 1 2 ]": 1,
        "[SM 9 8 7 ]": 4,
        "( ( ( [MAX 2 ) [MIN 4 7 ] ) 0 ] )": 4,
        "7": 7,
    }
    assert {text: listops.evaluate(listops.tokenise(text)) for text in cases} == cases


@pytest.mark.skipif(not LABELLED.exists(), reason="needs the published set in data/listops")
def test_listops_on_the_published_labels():
    rows = [
        line.split("\t")
        for line in gzip.decompress(LABELLED.read_bytes()).decode().splitlines()
    ]
    assert len(rows) == 10_000
    assert all(
        listops.evaluate(listops.tokenise(text)) == int(label) for label, text in rows
    )


def test_generated_listops_follow_the_rules():
    texts, arguments = listops.generate(20, 500, 2000), collections.Counter()
    assert len(set(texts)) == 20 and all(500 < len(text) < 2000 for text in texts)
    for text in texts:
        counts = [0]
        for token in text:
            if token == "]":
                arguments[counts.pop()] += 1
            else:
                counts[-1] += 1
                counts += [0] * token.startswith("[")
            assert len(counts) <= 10
        assert counts == [1]
    assert set(arguments) == set(range(2, 11))


def test_the_arenas_own_files(tmp_path):
    (tmp_path / "listops-1000").mkdir()
    for name in ("train", "val", "test"):
        text = "Source\tTarget\r\n" + "( ( ( [MAX 2 ) 9 ) ] )\t9\r\n" * 4
        (tmp_path / f"listops-1000/basic_{name}.tsv").write_text(text)
    task = stored.arena_listops(tmp_path)
    us, targets, _, mask = example_of(task)
    assert [listops.TOKENS[k] for k in us[mask].argmax(1)] == ["[MAX", "2", "9", "]"]
    assert (task.sizes, targets[0]) == ((4, 4, 4), 9)

    root = tmp_path / "pathfinder32/curv_contour_length_14"
    for folder in ("imgs/0", "metadata"):
        (root / folder).mkdir(parents=True)
    for k in range(10):
        PIL.Image.fromarray(np.uint8(255 * np.eye(32, k=k))).save(root / f"imgs/0/{k}.png")
    (root / "imgs/0/10.png").touch()
    lines = [f"imgs/0 {k}.png {k} {k % 2} 1.0 6 2 2 0.5 1 1\n" for k in range(11)]
    (root / "metadata/0.npy").write_text("".join(lines))
    us, targets, *_ = example_of(task := stored.pathfinder(tmp_path))
    assert (task.sizes, targets[0], us.shape, us.argmax()) == ((8, 1, 1), 1, (1024, 1), 3)
    main(
        [
            "run",
            "arena",
            "--preset=smoke",
            "--only=list*",
            f"--data-dir={tmp_path}",
            f"--results={tmp_path}",
        ]
    )
    record = Record.read(tmp_path / "smoke/arena", STUDIES["arena"].cells("smoke")[0])
    assert len(record.values("test_accuracy")) == 3


@pytest.fixture
def publisher(tmp_path, monkeypatch):
    served, archive = tmp_path / "served", io.BytesIO()
    served.mkdir()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("deep/inside/b.txt", "b")
    for name, contents in {"a": b"a", "all.zip": archive.getvalue()}.items():
        (served / name).write_bytes(contents)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = {"a": "a", "b": "all.zip", "changed": "a?", "gone": "gone"}
        sources = {
            f"set/{name}.txt": download.Source(
                f"http://127.0.0.1:{server.server_port}/{url}",
                hashlib.sha256(name.encode()).hexdigest(),
            )
            for name, url in urls.items()
        }
        monkeypatch.setattr(download, "SOURCES", sources)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path / "data"
        server.shutdown()


def test_downloads_are_checked(publisher):
    assert [download.find(publisher, f"set/{n}.*").read_text() for n in "ab"] == ["a", "b"]
    for name, cause in (("changed", "checksum"), ("gone", "404.*--data-dir")):
        with pytest.raises(SystemExit, match=cause):
            download.find(publisher, f"set/{name}.*")
    assert sorted(p.name for p in publisher.rglob("*")) == ["a.txt", "b.txt", "set"]
