"""The one training loop."""

__lazy_modules__ = ["optax"]

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray, PyTree

from .._arguments import as_positive, as_size
from .._devices import placed_like
from .._progress import progress_bar
from .._stability import project_stable, stability_penalty
from .._weight_decay import weight_decay_mask

Loss = Callable[[Any, Any, PRNGKeyArray], Float[Array, ""]]


@dataclasses.dataclass(frozen=True)
class History:
    """The course of a training run, as NumPy arrays.

    **Attributes:**

    - `loss`, `gradient_norm`: those of each update, with any penalty and before clipping.
    - `checks`: how many updates had been made at each validation, from 0.
    - `validation`: the score at each.
    - `best`: how many updates the returned model has had.

    !!! example

        ```python
        _, history = ctmem.minimise(
            lambda x, data, key: x**2, jnp.ones(()), None, updates=20, key=jr.key(0)
        )
        assert history.loss.shape == (20,)
        ```
    """

    loss: Float[np.ndarray, " updates"]
    gradient_norm: Float[np.ndarray, " updates"]
    checks: Int[np.ndarray, " checks"]
    validation: Float[np.ndarray, " checks"]
    best: int


class DivergenceError(FloatingPointError):
    """Training met a loss or a weight that is not finite.

    **Attributes:**

    - `model`: the best model from before that.
    - `history`: the [`ctmem.History`][] up to there.

    !!! example

        ```python
        try:
            ctmem.minimise(lambda x, *_: jnp.log(x), jnp.array(0.1), None, key=jr.key(0))
        except ctmem.DivergenceError as error:
            model = error.model
        ```
    """

    def __init__(self, message: str, model: Any = None, history: History | None = None):
        super().__init__(message)
        self.model, self.history = model, history


def minimise(
    loss: Loss,
    model: PyTree,
    data: PyTree,
    *,
    validate: Callable[[Any], Any] | None = None,
    updates: int = 1000,
    learning_rate: float | int = 3e-3,
    optimiser: optax.GradientTransformation | None = None,
    check_every: int | None = None,
    patience: int | None = 15,
    stability_weight: float | int = 100.0,
    progress: bool | None = None,
    key: PRNGKeyArray,
) -> tuple[PyTree, History]:
    """Trains any Equinox model on any loss. [`ctmem.train`][] is this loop on logs.

    The data stay on the device, and all updates between two checks are one compiled call.

    **Arguments:**

    - `loss`: `loss(model, data, key)` draws a batch with `key`, and returns a scalar. If it
        maps over the batch by [`ctmem.shard_vmap`][], all devices share the work. If it is
        an Equinox module, runs that differ only in arrays and `learning_rate` compile once.
    - `model`: its floating arrays are trained.
    - `data`: any pytree of arrays.
    - `validate`: `validate(model)` gives a score, where less is better. It gets the model
        in inference mode. Without it, the last model is returned.
    - `updates`: the most to make.
    - `learning_rate`: the peak of the default optimiser, which is AdamW with a short
        warm-up, a cosine decay, and gradients clipped to a norm of 1.
    - `optimiser`: any optax optimiser, in place of that.
    - `check_every`: the updates between validations, by default a fiftieth of all.
    - `patience`: how many checks in a row may fail to beat the best before training stops.
        None never stops early.
    - `stability_weight`: the weight of [`ctmem.stability_penalty`][], which is added to the
        loss. [`ctmem.project_stable`][] follows each update.
    - `progress`: whether to show a bar. By default only on a terminal or in a notebook.
    - `key`: for the batches and dropout.

    **Returns:**

    The model with the best score, which may be the one given, and a [`ctmem.History`][].
    If the loss or a weight stops being finite, it raises [`ctmem.DivergenceError`][].

    !!! example

        ```python
        def loss(layer, us, key):
            batch = jr.choice(key, us, (8,))
            return jnp.mean((jax.vmap(layer)(batch) - batch.cumsum(axis=1)) ** 2)

        layer = ctmem.SpectralMemory(1, 1, 8, key=jr.key(0))
        us = jr.normal(jr.key(1), (100, 20, 1))
        layer, history = ctmem.minimise(loss, layer, us, updates=50, key=jr.key(2))
        ```
    """
    updates = as_size("updates", updates)
    every = (
        -(-updates // 50) if check_every is None else as_size("check_every", check_every)
    )
    patience = updates if patience is None else as_size("patience", patience)
    weight = as_positive("stability_weight", stability_weight, or_zero=True)
    peak = as_positive("learning_rate", learning_rate) if optimiser is None else 0.0
    # Strong types from the start, or the second call would compile again.
    model, data = jax.tree.map(_on_device, (model, data))
    parameters, rest = eqx.partition(model, eqx.is_inexact_array)
    step = _Step(loss, rest, weight, optimiser, jnp.asarray(peak), updates)
    carry = parameters, step.optimiser().init(parameters)
    if not step.is_fixed():
        step = functools.partial(step)  # a new object, which is traced anew

    def score(model: PyTree) -> float:
        return (
            math.nan if validate is None else float(validate(eqx.nn.inference_mode(model)))
        )

    checks, scores, logs, best = [0], [score(model)], [np.empty((0, 2))], 0

    def history() -> History:
        losses, norms = np.concatenate(logs).T
        return History(losses, norms, np.array(checks), np.array(scores), checks[best])

    with progress_bar("Training", updates, "update", progress) as bar:
        while checks[-1] < updates and len(checks) - 1 - best < patience:
            count = min(every, updates - checks[-1])
            carry, log, finite = _advance(
                step,
                min(every, updates),
                carry,
                data,
                key,
                np.int32(checks[-1]),
                np.int32(count),
            )
            logs.append(np.asarray(log)[:count])
            if not (finite and np.isfinite(logs[-1]).all()):
                raise DivergenceError(_explain(history()), model, history())
            latest = eqx.combine(placed_like(carry[0], parameters), rest)
            checks.append(checks[-1] + count)
            scores.append(score(latest))
            if validate is None or scores[-1] < np.nan_to_num(scores[best], nan=np.inf):
                model, best = latest, len(checks) - 1
            shown = "" if validate is None else f", validation {scores[-1]:.3g}"
            bar.set_postfix_str(f"loss {logs[-1][:, 0].mean():.3g}{shown}", refresh=False)
            bar.update(count)
    if validate is not None and not math.isfinite(scores[best]):
        message = "The validation score was never finite. Look for NaN in its data."
        raise DivergenceError(message, model, history())
    return model, history()


class _Step(eqx.Module):
    """One update, which also gives its loss and gradient norm."""

    loss: Loss
    rest: PyTree
    stability_weight: float
    given: Any  # an optimiser or None; naming its type would import optax
    peak: Float[Array, ""]
    updates: int

    def is_fixed(self) -> bool:
        """Whether an equal step means the same. A plain loss, a schedule or an object of
        settings may have been changed since.
        """
        leaves = jax.tree.leaves(eqx.filter(self, eqx.is_array, inverse=True))
        is_plain = all(isinstance(x, int | float | str) or callable(x) for x in leaves)
        return is_plain and isinstance(self.loss, eqx.Module) and self.given is None

    def optimiser(self) -> optax.GradientTransformation:
        if self.given is not None:
            return self.given
        rise = self.updates // 20 + 1
        shape = optax.warmup_cosine_decay_schedule(
            1 / rise, 1, rise, self.updates + 2, 1e-3
        )
        return optax.chain(
            optax.clip_by_global_norm(1.0),
            # A good start has tiny gradients, which the usual epsilon would drown.
            optax.adamw(
                lambda count: self.peak * shape(count),
                b2=0.99,
                eps=1e-12,
                weight_decay=1e-4,
                mask=weight_decay_mask,
            ),
        )

    def __call__(self, carry: Any, data: PyTree, key: PRNGKeyArray) -> tuple[Any, Array]:
        def objective(parameters: PyTree) -> Array:
            model = eqx.combine(parameters, self.rest)
            penalty = stability_penalty(model, weight=self.stability_weight)
            return self.loss(model, data, key) + penalty

        parameters, moments = carry
        value, slopes = jax.value_and_grad(objective)(parameters)
        change, moments = self.optimiser().update(slopes, moments, parameters)
        parameters = project_stable(optax.apply_updates(parameters, change))
        return (parameters, moments), jnp.array([value, optax.tree.norm(slopes)], float)


def _on_device(leaf: Any) -> Any:
    if not eqx.is_inexact_array(leaf):
        return jnp.asarray(leaf) if eqx.is_array(leaf) else leaf
    return jnp.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))


@eqx.filter_jit
def _advance(
    step: Callable,
    most: int,
    carry: Any,
    data: PyTree,
    key: PRNGKeyArray,
    first: Int[ArrayLike, ""],
    count: Int[ArrayLike, ""],
) -> Any:
    """Makes `count` updates, up to `most`, and logs each one's loss and gradient norm."""

    def update(index: Array, state: Any) -> Any:
        carry, entry = step(state[0], data, jr.fold_in(key, first + index))
        return carry, state[1].at[index].set(entry)

    carry, log = lax.fori_loop(0, count, update, (carry, jnp.zeros((most, 2))))
    finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(carry[0])]
    return carry, log, jnp.array(finite).all()


def _explain(history: History) -> str:
    (bad,) = np.nonzero(~np.isfinite(history.loss + history.gradient_norm))
    if len(bad) and bad[0] == 0:
        return (
            "The loss or its gradient is not finite before any update. Look for NaN or "
            "infinity in the data and the model."
        )
    return (
        f"Training diverged at update {bad[0] if len(bad) else len(history.loss)}. Lower "
        "the learning rate, and look for NaN in the data. This error's `model` is the best "
        f"from before, at update {history.best}."
    )
