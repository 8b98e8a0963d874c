"""Tasks with a fixed set of examples, which are kept on the device."""

import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.image
import numpy as np
import pandas as pd
from jaxtyping import Array, Int, Integer

from .. import data
from .. import listops as language
from ..download import find
from .task import Example, Task

_Split = tuple[Integer[np.ndarray, "_ _"], Integer[np.ndarray, " _"]]


def _stored(
    splits: Sequence[_Split], decode: Callable[[Array, Array], Example], classes: int
) -> Task:
    def example(arrays: list, split: int, index: Int[Array, ""]) -> Example:
        inputs, labels = arrays[split]
        return decode(inputs[index], labels[index, None].astype(int))

    first, second, third = (len(labels) for _, labels in splits)
    arrays = jax.tree.map(jnp.asarray, list(splits))
    return Task(eqx.Partial(example, arrays), classes, (first, second, third))


def _images(splits: Sequence[_Split], classes: int) -> Task:
    """One pixel a row, as its z-score among all the pixels of some training images."""
    mean, deviation = (
        float(splits[0][0][:10_000].mean()),
        float(splits[0][0][:10_000].std()),
    )

    def decode(pixels: Array, label: Array) -> Example:
        return Example((pixels[:, None] - mean) / deviation, label)

    return _stored(splits, decode, classes)


@functools.cache
def permuted_mnist(folder: pathlib.Path, *, held_out: int) -> Task:
    """The pixels in one fixed random order. The last training images validate."""
    order = np.random.default_rng(0).permutation(784)
    (pixels, labels), test = data.mnist(folder, "train"), data.mnist(folder, "t10k")
    parts = slice(-held_out), slice(-held_out, None)
    splits = [*((pixels[part], labels[part]) for part in parts), test]
    return _images([(pixels[:, order], labels) for pixels, labels in splits], 10)


@functools.cache
def listops(folder: pathlib.Path, *, count: int, lengths: tuple[int, int]) -> Task:
    """`count` new expressions, of which the last two fiftieths validate and test."""
    texts, held = language.generate(count, *lengths), max(count // 50, 1)
    cuts = texts[: -2 * held], texts[-2 * held : -held], texts[-held:]
    return _expressions([(cut, map(language.evaluate, cut)) for cut in cuts], lengths[1])


def arena_listops(folder: pathlib.Path) -> Task:
    paths = [find(folder, f"listops-1000/basic_{n}.tsv") for n in ("train", "val", "test")]
    tables = [pd.read_csv(path, sep="\t") for path in paths]
    parts = [(map(language.tokenise, table["Source"]), table["Target"]) for table in tables]
    return _expressions(parts, 2000)


def _expressions(parts: Sequence[tuple[Any, Any]], longest: int) -> Task:
    codes = {token: code for code, token in enumerate(language.TOKENS)}

    def encode(tokens: Sequence[str]) -> np.ndarray:
        row = np.array([codes[token] for token in tokens], np.int8)
        return np.pad(row, (0, longest - len(row)), constant_values=-1)

    def decode(row: Array, label: Array) -> Example:
        return Example(jax.nn.one_hot(row, len(codes)), label, mask=row >= 0)

    splits = [
        (np.stack([encode(text) for text in texts]), np.fromiter(labels, int))
        for texts, labels in parts
    ]
    return _stored(splits, decode, 10)


@functools.cache
def pathfinder(folder: pathlib.Path) -> Task:
    """The Long Range Arena's hard Pathfinder: its files in order, split 80 / 10 / 10."""
    root, images, labels = find(folder, "pathfinder32/curv_contour_length_14"), [], []
    # These end in .npy, but are text: a folder, a file, a number and the label.
    for listing in sorted(root.glob("metadata/*.npy"), key=lambda path: int(path.stem)):
        for fields in map(str.split, listing.read_text().splitlines()):
            path = root / fields[0] / fields[1]
            if path.stat().st_size:  # One of the published images is empty.
                images.append(np.round(255 * matplotlib.image.imread(path)).astype("u1"))
                labels.append(int(fields[3]))
    cuts = [len(labels) * 8 // 10, len(labels) * 9 // 10]
    arrays = np.reshape(images, (len(labels), -1)), np.array(labels)
    return _images(list(zip(*(np.split(a, cuts) for a in arrays), strict=True)), 2)
