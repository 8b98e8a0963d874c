"""The one training loop."""

import dataclasses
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
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from .._arguments import as_positive, as_size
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

    - `loss`: `loss(model, data, key)` draws a batch with `key`, and returns a scalar.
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
    if optimiser is None:
        optimiser = _default_optimiser(as_positive("learning_rate", learning_rate), updates)
    assert optimiser is not None
    # Strong types from the start, or the second call would compile again.
    model, data = jax.tree.map(_on_device, (model, data))
    parameters, rest = eqx.partition(model, eqx.is_inexact_array)
    carry = parameters, optimiser.init(parameters)

    def objective(parameters: PyTree, data: PyTree, key: PRNGKeyArray) -> Array:
        model = eqx.combine(parameters, rest)
        return loss(model, data, key) + stability_penalty(model, weight=weight)

    advance = _compile(objective, optimiser, min(every, updates))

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
            carry, log, finite = advance(
                carry, data, key, np.int32(checks[-1]), np.int32(count)
            )
            logs.append(np.asarray(log)[:count])
            if not (finite and np.isfinite(logs[-1]).all()):
                raise DivergenceError(_explain(history()), model, history())
            latest = eqx.combine(carry[0], rest)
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


def _default_optimiser(peak: float, updates: int) -> optax.GradientTransformation:
    rise = updates // 20 + 1
    schedule = optax.warmup_cosine_decay_schedule(
        peak / rise, peak, rise, updates + 2, peak / 1000
    )
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        # A good start has tiny gradients, which the usual epsilon would drown.
        optax.adamw(
            schedule, b2=0.99, eps=1e-12, weight_decay=1e-4, mask=weight_decay_mask
        ),
    )


def _on_device(leaf: Any) -> Any:
    if not eqx.is_inexact_array(leaf):
        return jnp.asarray(leaf) if eqx.is_array(leaf) else leaf
    return jnp.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))


def _compile(
    objective: Loss, optimiser: optax.GradientTransformation, most: int
) -> Callable:
    """Makes `count` updates, up to `most`, and logs each one's loss and gradient norm."""

    @eqx.filter_jit
    def advance(
        carry: Any, data: PyTree, key: PRNGKeyArray, first: Array, count: Array
    ) -> Any:
        def update(index: Array, state: Any) -> Any:
            (parameters, moments), log = state
            batch_key = jr.fold_in(key, first + index)
            value, slopes = jax.value_and_grad(objective)(parameters, data, batch_key)
            change, moments = optimiser.update(slopes, moments, parameters)
            parameters = project_stable(optax.apply_updates(parameters, change))
            entry = jnp.array([value, optax.tree.norm(slopes)], log.dtype)
            return (parameters, moments), log.at[index].set(entry)

        carry, log = lax.fori_loop(0, count, update, (carry, jnp.zeros((most, 2))))
        finite = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(carry[0])]
        return carry, log, jnp.array(finite).all()

    return advance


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
