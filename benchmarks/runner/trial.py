"""One model on one task, ready to be trained from any seed at any learning rate."""

import functools
import pathlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int, PRNGKeyArray

import ctmem

from ..tasks.task import TEST, TRAINING, VALIDATION, Example, Task
from . import sizes
from .network import Network

Figures = dict[str, Any]


class Trial(NamedTuple):
    sizes: dict[str, int]
    run: Callable[[int, float], Figures]  # raises `ctmem.DivergenceError` if it does


def course(history: ctmem.History) -> Figures:
    """The figures that every run has."""
    return {
        "checks": history.checks.tolist(),
        "validation_curve": history.validation.tolist(),
        "validation_loss": float(np.nanmin(history.validation)),
        "last_loss": float(history.validation[-1]),
        "gradient_norm": float(np.median(history.gradient_norm)),
        "gradient_variance": float(np.var(history.gradient_norm)),
    }


def supervised(
    folder: pathlib.Path,
    *,
    task: Callable[[pathlib.Path], Task],
    network: dict[str, Any],
    updates: int,
    batch_size: int = 32,
    like: dict[str, Any] | None = None,
    match: Literal["parameters", "flops"] = "parameters",
    penalty: Callable[[Network], Array] | None = None,
    probes: dict[str, Callable[[pathlib.Path], Task]] | None = None,
    watch: Callable[[Network], Figures] | None = None,
    inspect: Callable[[Network], Figures] | None = None,
) -> Trial:
    """Trains a `Network` with the options `network`.

    Its sizes change to `match` those of the options `like`. `watch` gives figures at each
    validation, and `inspect` those of the best model, which is also tested on `probes`.
    """
    main = task(folder)
    others = {name: make(folder) for name, make in (probes or {}).items()}
    example = main.example(TRAINING, jnp.array(0))
    build = functools.partial(Network, example, main.out_size)

    def count(what: str, options: dict[str, Any]) -> int:
        shapes = eqx.filter_eval_shape(lambda: build(**options, key=jr.key(0)))
        if what == "parameters":
            return sizes.parameters(shapes)
        every_row = example._replace(mask=jnp.ones(len(example.us), bool))
        every_row = example if options.get("reads_state") else every_row
        run = functools.partial(Network.__call__, key=jr.key(0))
        return sizes.flops(run, shapes, every_row) // len(example.us)

    if like is not None:
        size, hidden = sizes.matched(
            lambda size, hidden: count(match, network | {"size": size, "hidden": hidden}),
            count(match, like),
            like["hidden"],
        )
        network = network | {"size": size, "hidden": hidden}
    loss = _Loss(batch_size, penalty)

    def run(seed: int, rate: float) -> Figures:
        model_key, batch_key = jr.split(jr.key(seed))
        watched: list[Figures] = []

        def validate(model: Network) -> float:
            watched.append({} if watch is None else watch(model))
            return _score(model, main, VALIDATION)["loss"]

        model, history = ctmem.minimise(
            loss, build(**network, key=model_key), main, validate=validate, updates=updates,
            learning_rate=rate, check_every=-(-updates // 10), patience=None, key=batch_key,
        )  # fmt: skip
        model = eqx.nn.inference_mode(model)
        scored = {"validation": (main, VALIDATION), "test": (main, TEST)}
        scored |= {name: (other, TEST) for name, other in others.items()}
        figures = {
            f"{name}_{figure}": value
            for name, (task, split) in scored.items()
            for figure, value in _score(model, task, split).items()
        }
        figures |= {name: [check[name] for check in watched] for name in watched[0]}
        return course(history) | figures | ({} if inspect is None else inspect(model))

    counts = {what: count(what, network) for what in ("parameters", "flops")}
    return Trial(counts | {"size": network["size"], "hidden": network["hidden"]}, run)


def _errors(
    outputs: Float[Array, "scored out_size"], example: Example
) -> dict[str, Float[Array, ""]]:
    targets = example.targets
    if targets.ndim == 2:
        return {"loss": jnp.mean((outputs - targets) ** 2)}
    losses = optax.softmax_cross_entropy_with_integer_labels(outputs, targets)
    return {"loss": losses.mean(), "accuracy": jnp.mean(outputs.argmax(axis=1) == targets)}


class _Loss(eqx.Module):
    batch_size: int
    penalty: Callable[[Network], Array] | None

    def __call__(self, model: Network, task: Task, key: PRNGKeyArray) -> Float[Array, ""]:
        def one(key: PRNGKeyArray) -> Float[Array, ""]:
            index_key, dropout_key = jr.split(key)
            example = task.example(TRAINING, jr.randint(index_key, (), 0, task.sizes[0]))
            return _errors(model(example, dropout_key), example)["loss"]

        loss = ctmem.shard_vmap(one)(jr.split(key, self.batch_size)).mean()
        return loss if self.penalty is None else loss + self.penalty(model)


def _score(model: Network, task: Task, split: int) -> dict[str, float]:
    """The means over a whole split."""
    size = task.sizes[split]
    batches = np.resize(np.arange(size), (-(-size // 128), 128))
    errors = [_errors_on(model, _examples(task, split, batch)) for batch in batches]
    return {
        name: float(np.concatenate([part[name] for part in errors])[:size].mean())
        for name in errors[0]
    }


@eqx.filter_jit
def _examples(task: Task, split: int, indices: Int[ArrayLike, " batch"]) -> Example:
    return eqx.filter_vmap(functools.partial(task.example, split))(indices)


@eqx.filter_jit
def _errors_on(model: Network, examples: Example) -> dict[str, Float[Array, " batch"]]:
    return eqx.filter_vmap(lambda example: _errors(model(example), example))(examples)
