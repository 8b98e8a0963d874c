"""The command, and files as users save them."""

import gzip
import io

import numpy as np
import pandas as pd
import pytest

from ctmem._cli import main
from ctmem.forecast import Forecaster, read_table

from .helpers import assert_close
from .plants import noise

TIMES = pd.date_range("2024-03-05 20:00", periods=60, freq="5h")
CLEAN = pd.DataFrame({"time": TIMES, "load": np.round(1500 + 90 * noise(60), 2)})
TEXT = CLEAN.to_csv(index=False)
HEADER, BODY = TEXT.split("\n", 1)


def dated(spelling):
    return CLEAN.to_csv(index=False, date_format=spelling)


def split(**spellings):
    columns = {name: TIMES.strftime(spelling) for name, spelling in spellings.items()}
    return pd.DataFrame(columns).assign(load=CLEAN["load"]).to_csv(index=False)


TWINS = {
    "semicolons": CLEAN.to_csv(index=False, sep=";", decimal=","),
    "tabs": CLEAN.to_csv(index=False, sep="\t"),
    "spaces": CLEAN.to_csv(index=False, sep=" "),
    "thousands": CLEAN.to_csv(index=False, float_format="{:,.2f}".format),
    "titles": f"Load report\nExported,2024-05-01\n# a, b, c\n\n{TEXT}",
    "commented header": f"# Load\n# {TEXT}# the end\n",
    "units": f"{HEADER}\n[UTC],[MW]\n{BODY}",
    "mark and empty rows": "\ufeff" + TEXT.replace("\n", ",\r\n,,\r\n   \r\n"),
    "row numbers and a note": CLEAN.assign(note="a, b").to_csv(),
    "day first": dated("%d/%m/%Y %H:%M"),
    "month first": dated("%m/%d/%y %I:%M %p"),
    "month names": dated("%d %b %Y %H:%M"),
    "date and time": split(Date="%d.%m.%Y", Time="%H.%M.%S"),
    "compact": dated("%Y%m%d%H"),
    "short date and time": split(Date="%d.%m.%y", Time="%H:%M"),
    "date and hhmm": split(date="%Y-%m-%d", hour="%H%M"),
    "date and hour": split(date="%Y%m%d", hour="%H"),
    "parts": split(Year="%Y", Month="%b", Day="%d", Hour="%H"),
    "midnight as 24": TEXT.replace("2024-03-10 00:", "2024-03-09 24:"),
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.csv").write_text(TEXT)
    return tmp_path


def assert_clean(table):
    assert table.iloc[:, 0].tolist() == TIMES.tolist()
    assert table.iloc[:, 1:].to_numpy().tolist() == CLEAN[["load"]].to_numpy().tolist()


@pytest.mark.parametrize("name", TWINS)
def test_a_file_reads_as_its_clean_twin(folder, name):
    (folder / "twin.csv").write_text(TWINS[name], "utf-8", newline="")
    assert_clean(read_table("twin.csv"))
    assert_clean(read_table("twin.csv", targets=" LOAD"))


def test_compressed_files_parquet_and_encodings(folder):
    (folder / "a.csv.GZ").write_bytes(gzip.compress(TEXT.encode()))
    CLEAN.to_csv("a.zip", index=False)
    CLEAN.set_index("time").to_parquet("a.parquet")
    for name in ("a.csv.GZ", "a.zip", "a.parquet"):
        assert_clean(read_table(name))
    (folder / "wide.csv").write_text(TEXT, "utf-16")
    assert_clean(read_table("wide.csv", encoding="utf-16"))
    with pytest.raises(ValueError, match="--encoding"):
        read_table("wide.csv")


def test_offsets_labels_and_epochs_are_kept(folder):
    rows = ["2024-03-31T01:00 UTC+1,NA,1", "2024-03-31T03:00+02:00,007,n/a"]
    (folder / "a.csv").write_text("\n".join(["when,id,y", *rows]))
    table = read_table("a.csv", series="id")
    assert table["when"].astype(str).tolist() == [
        "2024-03-31 02:00:00+02:00",
        "2024-03-31 03:00:00+02:00",
    ]
    assert table["id"].tolist() == ["NA", "007"] and table["y"].isna().tolist() == [
        False,
        True,
    ]
    for stamp in (1700000000123456789, 1700000000.1234567):
        (folder / "a.csv").write_text(f"timestamp,y\n{stamp},1\n")
        assert read_table("a.csv")["timestamp"].tolist() == [stamp]


def test_parts_of_a_date_go_by_their_names(folder):
    (folder / "a.csv").write_text("quarter,year,y\n3,2020,1\n4,2020,2\n")
    for time in (None, ["quarter", "year"]):
        assert read_table("a.csv", time)["time"].dt.month.tolist() == [7, 10]


def run(capsys, *arguments):
    code, (out, err) = main(list(arguments)), capsys.readouterr()
    return code, out, err


def with_first(value, count=1):
    return CLEAN.assign(load=[value] * count + CLEAN["load"][count:].tolist()).to_csv(
        index=False
    )


DOUBTS = {
    "code": (with_first(-200, 3), "--na -200", ["--na", "-200"]),
    "two codes": (
        with_first(-999, 6).replace("-999.0", "-888", 3),
        "--na -999",
        ["--na", "-999", "--na", "-888"],
    ),
    "real extreme": (with_first(99999, 1), "--keep 99999", ["--keep", "99999"]),
    "word": (with_first("offline"), "'offline' in data row 1", ["--na", "offline"]),
    "day or month": (
        CLEAN[:25].to_csv(index=False, date_format="%d/%m/%Y %H:%M"),
        "--dayfirst",
        ["--dayfirst"],
    ),
    "comma": (
        CLEAN.to_csv(index=False, float_format="{:,.0f}".format),
        "--decimal",
        ["--decimal", "."],
    ),
    "two targets": (
        CLEAN.assign(b=1).to_csv(index=False),
        "--target",
        ["--target", "load"],
    ),
    "two times": (
        CLEAN.assign(b=TIMES).rename(columns={"time": "a"}).to_csv(index=False),
        "--time",
        ["--time", "a"],
    ),
    "long": (
        pd.concat([CLEAN.assign(id="a"), CLEAN.assign(id="b")]).to_csv(index=False),
        "--series",
        ["--average"],
    ),
    "total": (TEXT + "Total,5\n", "'Total' in data row 61", None),
    "infinite": (with_first("inf"), "inf in data row 1", None),
    "unquoted commas": (TEXT.replace(".", ","), "more fields than the header", None),
    "no header": (BODY, "no row of column names", None),
    "only a header": (HEADER, "no rows", None),
    "empty": ("", "Cannot read", None),
    "too few": (CLEAN[:5].to_csv(index=False), "at least 10", None),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_a_doubt_names_its_cause_and_its_option(folder, capsys, name):
    text, message, remedy = DOUBTS[name]
    (folder / "a.csv").write_text(text)
    code, out, err = run(capsys, "forecast", "a.csv", "--horizon", "1d")
    assert (code, out) == (1, "") and message in err
    if remedy:
        assert run(capsys, "forecast", "a.csv", "--horizon", "1d", *remedy)[0] == 0


def test_the_command_is_the_library_and_reuses_a_model(folder, capsys):
    def median(out):
        return pd.read_csv(io.StringIO(out))["q0.5"].to_numpy()

    CLEAN[:50].to_csv("old.csv", index=False)
    CLEAN[50:].to_csv("new.csv", index=False)
    pictures = "--plot", "a.png", "--components", "b.svg"
    code, out, err = run(
        capsys, "forecast", "old.csv", "--horizon", "24h", "--save", "m", *pictures
    )
    model = Forecaster("24h").fit(CLEAN[:50])
    assert code == 0 and "Rows:     50" in err and "Periods:  none" in err
    assert_close(median(out), model.predict()["q0.5"].to_numpy(), 1e-12)
    assert (folder / "a.png").read_bytes().startswith(b"\x89PNG") and (
        folder / "b.svg"
    ).exists()
    expected = model.predict(CLEAN)["q0.5"].to_numpy()
    for arguments in (["clean.csv"], ["new.csv", "--update", "--save", "m"], []):
        assert_close(
            median(run(capsys, "forecast", *arguments, "--model", "m")[1]), expected, 1e-9
        )


def test_a_backtest(folder, capsys):
    code, out, err = run(
        capsys, "backtest", "clean.csv", "--horizon", "24h", "--origins", "5"
    )
    expected = Forecaster("24h").backtest(CLEAN, 5)
    assert code == 0 and expected["verdict"].iloc[0] in err
    assert_close(
        pd.read_csv(io.StringIO(out))["mae"].to_numpy(), expected["mae"].to_numpy(), 1e-12
    )


def test_names_stay_text_in_the_csv(folder, capsys):
    CLEAN.rename(columns={"load": "=1+1"}).assign(**{"@id": "-a"}).to_csv(
        "a.csv", index=False
    )
    run(capsys, "forecast", "a.csv", "--horizon", "5h", "--series", "@id", "--out", "b.csv")
    table = pd.read_csv("b.csv")
    assert table[["'@id", "target"]].to_numpy().tolist() == [["'-a", "'=1+1"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("clean.csv --horizon 5h --out ./clean.csv", "would overwrite"),
        ("clean.csv --horizon 5h --out absent/a.csv", "folder that exists"),
        ("clean.csv --horizon 5h --plot a.txt", ".png"),
        ("absent.csv --horizon 5h", "does not exist"),
        ("clean.csv", "--horizon"),
        ("--model clean.csv", "not a ctmem model"),
    ],
)
def test_bad_options_lose_nothing(folder, capsys, arguments, message):
    code, _, err = run(capsys, "forecast", *arguments.split())
    assert code == 1 and message in err and (folder / "clean.csv").read_text() == TEXT


def test_a_file_beyond_the_limit_is_refused_unread(folder):
    with open("large.csv", "wb") as file:
        file.truncate(3 * 2**30)
    with pytest.raises(ValueError, match="limit is 2"):
        read_table("large.csv")


def test_midnight_as_24_00_late_in_a_file(tmp_path):
    times = pd.date_range("2024-03-01 00:10", periods=200, freq="10min")
    text = "\n".join(f"{time:%Y-%m-%d %H:%M},{k}" for k, time in enumerate(times))
    path = tmp_path / "late.csv"
    path.write_text("time,y\n" + text.replace("03-02 00:00", "03-01 24:00"))
    assert read_table(path)["time"].tolist() == times.tolist()
