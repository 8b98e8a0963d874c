"""ctmem's layers as a `Network` makes them, with `timescales` up to the task's length."""

from typing import Any

from jaxtyping import PRNGKeyArray

import ctmem


def spectral(
    in_size: int, size: int, horizon: int, key: PRNGKeyArray, **options: Any
) -> ctmem.SpectralMemory:
    options = {"out_size": size, "timescales": (1, horizon)} | options
    return ctmem.SpectralMemory(in_size, state_size=size, key=key, **options)


def fractional(
    in_size: int,
    size: int,
    horizon: int,
    key: PRNGKeyArray,
    modes: int = 16,
    **options: Any,
) -> ctmem.FractionalMemory:
    return ctmem.FractionalMemory(
        in_size, size, modes, timescales=(1, horizon), key=key, **options
    )


def fractional_rnn(
    in_size: int,
    size: int,
    horizon: int,
    key: PRNGKeyArray,
    modes: int = 16,
    **options: Any,
) -> ctmem.FractionalRNN:
    return ctmem.FractionalRNN(
        in_size, size, modes, timescales=(1, horizon), key=key, **options
    )


def cyclic(
    in_size: int, size: int, horizon: int, key: PRNGKeyArray, hop: int = 1, **options: Any
) -> ctmem.CyclicMemory:
    timescales = (hop, max(hop, horizon))
    return ctmem.CyclicMemory(
        in_size, size, size, timescales=timescales, key=key, **options
    )


def dmdc(in_size: int, size: int, horizon: int, key: PRNGKeyArray) -> ctmem.DMDcMemory:
    return ctmem.DMDcMemory(in_size, size, size, timescales=(1, horizon), key=key)


def stack(
    in_size: int, size: int, horizon: int, key: PRNGKeyArray, depth: int
) -> ctmem.Stack:
    return ctmem.Stack(
        in_size, size, size, width=size, depth=depth, timescales=(1, horizon), key=key
    )
