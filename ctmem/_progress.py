__lazy_modules__ = ["tqdm.auto"]

from typing import Any

from tqdm.auto import tqdm

from ._arguments import check_option


def progress_bar(label: str, total: int, unit: str, progress: bool | None) -> Any:
    """A bar on standard error. If `progress` is None, only on a terminal."""
    check_option("progress", progress, (None, False, True))
    hidden = None if progress is None else not progress
    return tqdm(desc=label, total=total, unit=unit, disable=hidden)
