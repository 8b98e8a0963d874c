"""Finds a data set's file in a folder, and fetches it from its publisher if need be."""

import fnmatch
import hashlib
import io
import pathlib
import sys
import urllib.request
import zipfile
from typing import NamedTuple


class Source(NamedTuple):
    url: str  # of the file, or of a zip archive that holds it
    sha256: str  # of the file


_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist/"
_ETT = "https://raw.githubusercontent.com/zhouhaoyi/ETDataset/"
_CELL = "https://data.mendeley.com/public-api/zip/wykht8y7tg/download/1"
SOURCES = {
    "mnist/t10k-images-idx3-ubyte.gz": Source(
        _MNIST + "t10k-images-idx3-ubyte.gz",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    "mnist/t10k-labels-idx1-ubyte.gz": Source(
        _MNIST + "t10k-labels-idx1-ubyte.gz",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
    "mnist/train-images-idx3-ubyte.gz": Source(
        _MNIST + "train-images-idx3-ubyte.gz",
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    "mnist/train-labels-idx1-ubyte.gz": Source(
        _MNIST + "train-labels-idx1-ubyte.gz",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    "ett/ETTh1.csv": Source(
        _ETT + "1d16c8f4f943005d613b5bc962e9eeb06058cf07/ETT-small/ETTh1.csv",
        "f18de3ad269cef59bb07b5438d79bb3042d3be49bdeecf01c1cd6d29695ee066",
    ),
    "panasonic_18650pf/03-18-17_02.17 25degC_Cycle_1_Pan18650PF.mat": Source(
        _CELL, "2926d32c3790062a5b29eeb5fdde7a580ae4d09b7a50b4ee9951ae5a42f24e28"
    ),
    "panasonic_18650pf/03-19-17_03.25 25degC_Cycle_2_Pan18650PF.mat": Source(
        _CELL, "9e716ba5040ead435bec2c3d382c87db1b8f7580ea262e2d8613bc109e3e67ea"
    ),
    "panasonic_18650pf/03-19-17_09.07 25degC_Cycle_3_Pan18650PF.mat": Source(
        _CELL, "e7623286ed0f3269021141e2efdba95eb648a68e725d2c63520ce693623511fb"
    ),
    "panasonic_18650pf/03-19-17_14.31 25degC_Cycle_4_Pan18650PF.mat": Source(
        _CELL, "5623114bb567a4afd9ffc5167a8d3961682d5d332030d070e735659c18082895"
    ),
    "panasonic_18650pf/03-20-17_01.43 25degC_US06_Pan18650PF.mat": Source(
        _CELL, "c12a57f8fa2bfcb7fcd30f243781390e1567acb369da647e6bdc08885deb0ac4"
    ),
    "panasonic_18650pf/03-20-17_05.56 25degC_HWFTa_Pan18650PF.mat": Source(
        _CELL, "333d23b6eb7615d673190ee77d74e54f76ddbdc2b607eae6d1dd57ef6ed0e77b"
    ),
}
# These have no address that gives the file itself.
PAGES = {
    "silverbox": "https://www.nonlinearbenchmark.org/",
    "cascaded_tanks": "https://www.nonlinearbenchmark.org/",
    "physionet2012": "https://physionet.org/files/challenge-2012/1.0.0/",
    "listops-1000": "https://github.com/google-research/long-range-arena",
    "pathfinder32": "https://github.com/google-research/long-range-arena",
}


def find(folder: pathlib.Path, pattern: str) -> pathlib.Path:
    """The first file under `folder` that matches."""
    for path in sorted(folder.glob(pattern)):
        return path
    for name in fnmatch.filter(SOURCES, pattern):
        _download(folder, SOURCES[name].url)
        return folder / name
    page = PAGES[pattern.split("/")[0]]
    raise SystemExit(f"No file matches {folder / pattern}. Get it from {page}.")


def _download(folder: pathlib.Path, url: str) -> None:
    """Saves every missing file that comes from this address."""
    print(f"Downloading {url}", file=sys.stderr)
    wanted = [n for n, s in SOURCES.items() if s.url == url and not (folder / n).exists()]
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            contents = response.read()
    except OSError as error:
        raise SystemExit(
            f"Cannot download {url}: {error}. Put the file at {folder / wanted[0]}, or "
            "name a folder that has it by --data-dir."
        ) from error
    files = [contents]
    if zipfile.is_zipfile(io.BytesIO(contents)):
        archive, names = zipfile.ZipFile(io.BytesIO(contents)), set(map(_last, wanted))
        files = [archive.read(n) for n in archive.namelist() if _last(n) in names]
    by_checksum = {hashlib.sha256(file).hexdigest(): file for file in files}
    for name in wanted:
        if SOURCES[name].sha256 not in by_checksum:
            raise SystemExit(
                f"{name} from {url} has the wrong checksum, and was not saved."
            )
        draft = folder / f".{SOURCES[name].sha256}"
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(by_checksum[SOURCES[name].sha256])
        draft.replace(folder / name)


def _last(name: str) -> str:
    return name.rpartition("/")[2]
