"""Terms to add to a loss, which keep a generator's spectrum where it is wanted."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Complex, Real

from ._generators.base import AbstractGenerator
from ._generators.block_diagonal import BlockDiagonal
from ._generators.cycle import MarkovCycle
from ._generators.flow import Scalar

_Number = Real[ArrayLike, ""]


def frequency_cap_penalty(
    cycle: MarkovCycle,
    max_frequency: _Number,
    *,
    weight: _Number = 1.0,
    evenness: _Number = 0.0,
) -> Scalar:
    r"""The trust region to train a cycle with. It needs no eigensolver.

    $$\alpha\,\operatorname{relu}(\Omega - \Omega_\text{max})^2 + \beta\,\sigma^2$$

    Where the first term is 0, no frequency exceeds `max_frequency`. For a hard
    constraint, give `max_frequency` to the cycle or its layer.

    **Arguments:**

    - `cycle`: such as `layer.generator`.
    - `max_frequency`: in radians per unit of `dt`.
    - `weight`: $\alpha$.
    - `evenness`: $\beta$, the weight on the square of the cycle's `nonuniformity()`.
        Uneven rates lower the true frequencies far below $\Omega$.

    !!! example

        ```python
        penalty = ctmem.frequency_cap_penalty(ctmem.MarkovCycle(8), 0.5)
        assert jnp.isclose(penalty, (0.95 - 0.5) ** 2)
        ```
    """
    _check_cycle("cycle", cycle)
    excess = jax.nn.relu(cycle.frequency_bound() - max_frequency)
    return excess**2 * weight + cycle.nonuniformity() ** 2 * evenness


def envelope_penalty(
    cycle: MarkovCycle, reference: MarkovCycle | None = None, *, weight: _Number = 1.0
) -> Scalar:
    r"""The product-matched penalty on frequencies above an envelope.

    $$\alpha\,\operatorname{mean}_k \operatorname{relu}\big(|\operatorname{Im}\lambda_k|
    - \text{envelope}_{m(k)}\big)^2$$

    No cycle exceeds its own envelope, so without a `reference` this is zero up to
    round-off, and is only a check of the bound.

    **Arguments:**

    - `cycle`: such as `layer.generator`.
    - `reference`: a cycle of the same size whose envelope is the limit, such as the one
        that training started from. It gets no gradient.
    - `weight`: $\alpha$.

    !!! example

        ```python
        slower = ctmem.MarkovCycle(8, timescales=(2, 1000))
        assert ctmem.envelope_penalty(ctmem.MarkovCycle(8), slower) > 0
        ```
    """
    _check_cycle("cycle", cycle)
    if reference is None:
        envelope = cycle.envelope()
    else:
        _check_cycle("reference", reference)
        if reference.state_size != cycle.state_size:
            raise ValueError(
                f"`reference` must have the {cycle.state_size} states of `cycle`, got "
                f"{reference.state_size}."
            )
        envelope = lax.stop_gradient(reference.envelope())
    sectors = (np.arange(cycle.state_size) + 1) // 2
    excess = jnp.abs(cycle.eigenvalues().imag) - jnp.pad(envelope, (1, 0))[sectors]
    return jnp.mean(jax.nn.relu(excess) ** 2) * weight


def damping_penalty(
    generator: AbstractGenerator, margin: _Number, *, weight: _Number = 1.0
) -> Scalar:
    r"""$\alpha \sum_k \operatorname{relu}(\operatorname{Re}\lambda_k + \text{margin})^2$:
    asks every mode to decay at least at the rate `margin`, per unit of `dt`.

    A cycle's stationary mode is left out, since no rate moves it.

    !!! example

        ```python
        assert ctmem.damping_penalty(ctmem.ModePairs(16), 0.01) > 0
        ```
    """
    return jnp.sum(jax.nn.relu(_movable_eigenvalues(generator).real + margin) ** 2) * weight


def spectral_radius_penalty(
    generator: AbstractGenerator,
    dt: _Number = 1.0,
    *,
    radius: _Number = 1.0,
    weight: _Number = 1.0,
) -> Scalar:
    r"""$\alpha \sum_k \operatorname{relu}(|e^{\Delta\lambda_k}| - \text{radius})^2$, on the
    eigenvalues of a step of length `dt`.

    A cycle's stationary mode is left out, since no rate moves it. For a generator that is
    stable by construction, only a `radius` below 1 has an effect.

    !!! example

        ```python
        assert ctmem.spectral_radius_penalty(ctmem.ModePairs(16), radius=0.9) > 0
        ```
    """
    moduli = jnp.exp(dt * _movable_eigenvalues(generator).real)
    return jnp.sum(jax.nn.relu(moduli - radius) ** 2) * weight


def _movable_eigenvalues(generator: Any) -> Complex[Array, " modes"]:
    if not isinstance(generator, AbstractGenerator):
        raise ValueError(
            "`generator` must be a generator, such as `layer.generator`, got "
            f"{type(generator).__name__}."
        )
    if isinstance(generator, BlockDiagonal):
        return jnp.concatenate([_movable_eigenvalues(part) for part in generator.parts])
    values = generator.eigenvalues()
    return values[1:] if isinstance(generator, MarkovCycle) else values


def _check_cycle(name: str, cycle: Any) -> None:
    if not isinstance(cycle, MarkovCycle):
        raise ValueError(
            f"`{name}` must be a `ctmem.MarkovCycle`, got {type(cycle).__name__}. The "
            "envelope bounds the frequencies of a cycle and of nothing else."
        )
