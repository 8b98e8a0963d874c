"""Each layer as a float64 loop on NumPy and SciPy, sharing nothing with the engine.

A layer's matrices are read from it; the tests of each layer check those against their
formulas.
"""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import scipy.linalg
import scipy.special

import ctmem

from .helpers import in_float64, map_floats


def discretize(matrix, dt):
    size = len(matrix)
    augmented = np.zeros((2 * size, 2 * size))
    augmented[:size] = np.hstack([matrix, np.eye(size)])
    top = scipy.linalg.expm(float(dt) * augmented)[:size]
    return top[:, :size], top[:, size:]


def discretize_exactly(matrix, dt):
    """A and K from mpmath, where SciPy's own rounding would show."""
    size = len(matrix)
    with mpmath.workdps(60):
        augmented = mpmath.zeros(2 * size)
        augmented[:size, :size] = mpmath.matrix(np.asarray(matrix, float).tolist())
        augmented[:size, size:] = mpmath.eye(size)
        top = np.array(mpmath.expm(augmented * float(dt)).tolist(), float)[:size]
    return top[:, :size], top[:, size:]


def evaluate(function, module):
    """`function(module)`, worked out in float64."""
    with jax.enable_x64(True):
        module = map_floats(jnp.asarray, in_float64(module))
        return in_float64(eqx.filter_jit(function)(module))


def run(layer, us, dt=1.0, mask=None, reset=None):
    """Drops the masked rows, cuts at the resets, and runs each piece from the start."""
    us, layer = np.asarray(us, np.float64), in_float64(layer)
    dt = np.broadcast_to(np.asarray(dt, np.float64), len(us))
    mask = np.ones(len(us), bool) if mask is None else mask
    piece = np.zeros(len(us)) if reset is None else np.cumsum(reset)
    ys = np.zeros((len(us), layer.out_size))
    for index in np.unique(piece[mask]):
        rows = mask & (piece == index)
        ys[rows] = loop(layer, us[rows], dt[rows])
    return ys


@functools.singledispatch
def loop(layer, us, dt):
    raise NotImplementedError(type(layer))


def direct(D, us):
    return 0 if D is None else D * us if D.ndim == 1 else us @ D.T


def _matrices(layer):
    system = layer.state_space()
    pathways = (system.held, system.impulse, system.readout, system.feedthrough)
    return system.generator.matrix(), *pathways


@loop.register
def _(layer: ctmem.AbstractLinearMemory, us, dt):
    J, held, impulse, C, D = evaluate(_matrices, layer)
    if layer.selector is not None:
        dt = dt * np.logaddexp(0, us @ layer.selector) / np.log(2)
    step = functools.cache(lambda dt: discretize(J, dt))
    x, ys = np.zeros(len(J)), []
    for u, length in zip(us, dt, strict=True):
        A, K = step(length)
        x = A @ x
        if held is not None:
            x += K @ held @ u
        if impulse is not None:
            x += impulse @ u
        ys.append(C @ x + direct(D, u))
    return np.array(ys)


def affine(linear, xs):
    return xs @ linear.weight.T + (0 if linear.bias is None else linear.bias)


@loop.register
def _(block: ctmem.Block, us, dt):
    centred = us - us.mean(1, keepdims=True)
    normed = centred / np.sqrt(us.var(1, keepdims=True) + 1e-5)
    hs = loop(block.memory, normed * block.norm.weight + block.norm.bias, dt)
    hs = hs * (1 + np.tanh(np.sqrt(2 / np.pi) * (hs + 0.044715 * hs**3))) / 2
    value, gate = np.split(affine(block.mixer, hs), 2, axis=1)
    return us + value * scipy.special.expit(gate)


@loop.register
def _(stack: ctmem.Stack, us, dt):
    hs = affine(stack.encoder, us)
    for block in stack.blocks:
        hs = loop(block, hs, dt)
    return affine(stack.decoder, hs)


@loop.register
def _(layer: ctmem.Bidirectional, us, dt):
    reversed_times = -np.cumsum(dt)[::-1]
    back = loop(layer.backward, us[::-1], np.append(dt[-1], np.diff(reversed_times)))
    ahead = loop(layer.forward, us, dt)
    return ahead + back[::-1] if layer.merge == "sum" else np.hstack([ahead, back[::-1]])


def _bank_parts(bank):
    return bank.rates(), bank.weights(), bank.order()


def relative_history(bank, us, dt, zero_past=False):
    """r = a x - Σ w q, with q' = x - λ q at rest on the first input or on 0."""
    rates, weights, _ = evaluate(_bank_parts, bank)
    q, rs = np.outer(1 / rates, us[0] * (not zero_past)), []
    for u, length in zip(us, dt, strict=True):
        A, K = discretize(np.diag(-rates), length)
        q = A @ q + np.outer(K.sum(axis=1), u)
        rs.append(np.sum(weights / rates) * u - weights @ q)
    return np.array(rs)


@loop.register
def _(layer: ctmem.FractionalMemory, us, dt):
    bank = layer.generator
    rates, weights, p = evaluate(_bank_parts, bank)
    total = np.sum(weights / rates)
    memory = total * us - relative_history(bank, us, dt, layer.zero_past)
    if layer.phasor is not None:
        C = scipy.special.gamma(p) * np.exp(0.5j * np.pi * p)
        centre = (bank.time_unit * np.sqrt(bank.span)) ** -p
        quadrature = (centre * memory - C.real * us) / C.imag
        memory = (layer.phasor[0] * us + layer.phasor[1] * quadrature) / centre
    return memory / total @ layer.readout.T + direct(layer.feedthrough, us)


@loop.register
def _(layer: ctmem.FractionalRNN, us, dt):
    h, hs = np.zeros(layer.out_size), []
    for drive in loop(layer.memory, us, dt):
        new, gate = np.split(drive + layer.recurrent @ h + layer.bias, [layer.out_size])
        share = scipy.special.expit(gate) if layer.gated else 1
        h = (1 - share) * h + share * np.tanh(new)
        hs.append(h)
    return np.array(hs)


def _perceptron(net, x, u):
    if net is None:
        return 0
    hidden = np.tanh(net.state_weight @ x + net.input_weight @ u)
    return net.gate * (net.output_weight @ hidden)


def dmdc_parts(layer):
    """J, the rest of the vector field, and the readout, in the state less its centre."""
    layer, frame = in_float64(layer), layer.frame
    rates = np.array(frame.rates) / layer.generator.time_unit

    def scaled(u):
        return np.append((u - frame.input_offset) / frame.input_scale, 1)

    def drive(x, u):
        return rates * (
            layer.input_weight @ scaled(u) + _perceptron(layer.residual, x, scaled(u))
        )

    def read(x, u):
        y = layer.readout @ x + layer.feedthrough @ scaled(u)
        y += _perceptron(layer.correction, x, scaled(u))
        return frame.output_offset + y * frame.output_scale

    return evaluate(_generator_matrix, layer), drive, read


def _generator_matrix(layer):
    return layer.generator.matrix()


@loop.register
def _(layer: ctmem.DMDcMemory, us, dt):
    J, drive, read = dmdc_parts(layer)
    step = functools.cache(lambda dt: discretize(J, dt))
    x, ys = -np.array(layer.frame.centre), []
    for u, length in zip(us, dt, strict=True):
        A, K = step(length)
        x = A @ x + K @ drive(x, u)
        ys.append(read(x, u))
    return np.array(ys)
