import math

import equinox as eqx
import jax

from .._arguments import as_size, check_option
from .kernel import has_kernel

# Up to about 32 MB, the C library reuses memory. Beyond that each call gets fresh pages,
# which cost more than running the chunks twice.
_WHOLE = 7 * 2**20
_CHUNK = 2**22
_KEPT = 5 * 2**20
_FEWEST_ROWS = 8


class Exact(eqx.Module):
    """The default `method` of every layer: exact steps, on a schedule that suits the
    platform. The schedule changes time and memory, and results only by round-off.

    !!! example

        ```python
        layer = ctmem.SpectralMemory(3, 2, 16, key=jr.key(0))
        ys = layer(jnp.ones((100, 3)), method=ctmem.Exact(parallel=True))
        ```
    """

    parallel: bool | None = eqx.field(static=True)
    chunk_size: int | None = eqx.field(static=True)
    kernel: bool | None = eqx.field(static=True)
    axis_name: str | None = eqx.field(static=True)
    # How many sequences, and how many layers of each, keep their arrays at once.
    _batch: int = eqx.field(static=True, repr=False)
    _depth: int = eqx.field(static=True, repr=False)

    def __init__(
        self,
        *,
        parallel: bool | None = None,
        chunk_size: int | None = None,
        kernel: bool | None = None,
        axis_name: str | None = None,
        _batch: int = 1,
        _depth: int = 1,
    ):
        """**Arguments:**

        - `parallel`: whether the rows of a chunk are combined as a tree, in a number of
            passes that grows with the logarithm of its length, or one after another. By
            default they are, unless JAX's default backend is the CPU. Set it to export
            for a GPU from a CPU.
        - `chunk_size`: how many rows have their states in memory at once. By default
            the whole sequence if `parallel` or if the batch is small, and else up to 16
            megabytes of it.
        - `kernel`: whether, if `parallel`, mode pairs with no resets are swept by a Mosaic
            GPU kernel and not as a tree. By default they are on an H100 or H200, if it is
            the only device or the call is in `shard_map`. With 64 bits enabled, never.
        - `axis_name`: inside `jax.shard_map`, the mesh axis over which the rows are split.
            `state` is then the one before the first shard, and that after the last is
            returned. It is for linear layers, and blocks and stacks of them.
        """
        check_option("parallel", parallel, (None, False, True))
        check_option("kernel", kernel, (None, False, True))
        self.parallel, self.kernel, self.axis_name = parallel, kernel, axis_name
        self._batch, self._depth = _batch, _depth
        self.chunk_size = None if chunk_size is None else as_size("chunk_size", chunk_size)

    @property
    def is_parallel(self) -> bool:
        return jax.default_backend() != "cpu" if self.parallel is None else self.parallel

    @property
    def uses_kernel(self) -> bool:
        return has_kernel() if self.kernel is None else self.kernel

    def check_whole(self, what: str) -> None:
        if self.axis_name is not None:
            raise ValueError(
                f"`axis_name` splits only the rows of linear layers, not those of {what}. "
                "Split the batch instead, by `ctmem.shard_vmap`."
            )

    def can_keep(self, numbers: int) -> bool:
        """Whether a sequence's inputs, states and outputs, so many `numbers` in all, fit
        beside a chunk's arrays.
        """
        return self.chunk_size is None and self._batch * self._depth * numbers <= _KEPT

    def rows_per_chunk(self, length: int, numbers: int, group: int = 1) -> int:
        """For `length` rows, each standing for `group` of the user's, whose backward pass
        keeps so many `numbers` apiece.
        """
        if self.chunk_size is not None:
            return min(math.ceil(self.chunk_size / group), length)
        if self.is_parallel or self._batch * self._depth * length * numbers <= _WHOLE:
            return length
        # What looks like one sequence may be a member of an unseen batch.
        rows = _CHUNK // (max(self._batch, 4) * numbers)
        rows = max(min(rows, length // 3), _FEWEST_ROWS)
        return dividing(length, min(length, rows))


def dividing(length: int, target: int) -> int:
    """A size near `target` that divides `length`, or else needs the least padding."""
    sizes = range(max(1, target * 2 // 3), target * 3 // 2 + 1)
    if divisors := [size for size in sizes if length % size == 0]:
        return min(divisors, key=lambda size: abs(size - target))
    return math.ceil(length / math.ceil(length / target))
