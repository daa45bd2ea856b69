"""The models of bench/baselines.py in JAX, with vmap over the stack and scan over the steps, all under jit."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench import baselines
from fasticl.grid.cell import Cell

Weights = dict[str, Array]  # named as in the PyTorch baseline
Drop = Callable[[Array], Array]


def _linear(w: Weights, name: str, x: Array) -> Array:
    y = x.reshape(-1, x.shape[-1]) @ w[f"{name}.weight"].T
    return y.reshape(*x.shape[:-1], -1) + w.get(f"{name}.bias", 0)


def _norm(w: Weights, name: str, x: Array) -> Array:
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return centred * scale * w[f"{name}.weight"] + w[f"{name}.bias"]


def _attention(cell: Cell, w: Weights, x: Array, drop: Drop) -> Array:
    batch, tokens, _ = x.shape
    qkv = _linear(w, "qkv.1", _norm(w, "qkv.0", x))
    q, k, v = qkv.reshape(batch, tokens, 3, cell["heads"], -1).transpose(2, 0, 3, 1, 4)
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + jnp.triu(jnp.full((tokens, tokens), -1e30), 1)
    mixed = (drop(jax.nn.softmax(scores)) @ v).transpose(0, 2, 1, 3).reshape(x.shape)
    x = x + drop(_linear(w, "mix.0", mixed))
    activation: Any = jax.nn.gelu if cell["activation"] == "gelu" else jax.nn.relu
    return x + drop(_linear(w, "mlp.3", activation(_linear(w, "mlp.1", _norm(w, "mlp.0", x)))))


def _mamba(cell: Cell, w: Weights, x: Array, drop: Drop) -> Array:
    u, z = jnp.split(_linear(w, "expand.1", _norm(w, "expand.0", x.swapaxes(0, 1))), 2, -1)  # [T, B, E]
    taps, rank = cell["conv"], w["step.weight"].shape[1]
    padded = jnp.pad(u, ((taps - 1, 0), (0, 0), (0, 0)))
    u = jax.nn.silu(sum((padded[i : i + len(u)] * w["conv.weight"][:, 0, i] for i in range(taps)), w["conv.bias"]))
    low_rank, B, C = jnp.split(_linear(w, "select", u), [rank, rank + cell["state"]], -1)
    dt, A = jax.nn.softplus(_linear(w, "step", low_rank)), -jnp.exp(w["log_rate"])

    def token(state: Array, now: tuple[Array, ...]) -> tuple[Array, Array]:
        dt, u, B, C = now
        state = jnp.exp(dt[:, None] * A) * state + B[..., None] * (dt * u)[:, None]
        return state, (state * C[..., None]).sum(1)

    _, y = jax.lax.scan(token, jnp.zeros((len(x), *A.shape)), (dt, u, B, C))
    return x + _linear(w, "contract", (y + w["skip"] * u) * jax.nn.silu(z)).swapaxes(0, 1)


def _lstm(cell: Cell, w: Weights, x: Array, drop: Drop) -> Array:
    def token(before: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
        input_gate, forget_gate, cell_gate, output_gate = jnp.split(gates + _linear(w, "from_state", before[0]), 4, -1)
        memory = jax.nn.sigmoid(forget_gate) * before[1] + jax.nn.sigmoid(input_gate) * jnp.tanh(cell_gate)
        state = jax.nn.sigmoid(output_gate) * jnp.tanh(memory)
        return (state, memory), state

    zeros = jnp.zeros_like(x[:, 0])
    return jax.lax.scan(token, (zeros, zeros), _linear(w, "from_input", x.swapaxes(0, 1)))[1].swapaxes(0, 1)


def loss(cell: Cell, w: Weights, inputs: Array, targets: Array, key: Array) -> Array:
    """Return one model's mean loss on a batch. `key` seeds its dropout."""
    dropout_rate, keys = cell.settings.get("dropout", 0), iter(jax.random.split(key, 1 + 3 * cell["layers"]))

    def drop(x: Array) -> Array:
        if not dropout_rate:
            return x
        return jnp.where(jax.random.bernoulli(next(keys), 1 - dropout_rate, x.shape), x / (1 - dropout_rate), 0)

    x = drop((w["embed.weight"][inputs] if cell.layout.symbols else _linear(w, "embed", inputs)) + w.get("position", 0))
    block = {"transformer": _attention, "mamba": _mamba, "lstm": _lstm}[cell["model"]]
    for prefix in (f"blocks.{layer + 1}." for layer in range(cell["layers"])):
        x = block(cell, {name.removeprefix(prefix): value for name, value in w.items()}, x, drop)
    x = x[:, cell.layout.read]
    outputs = _linear(w, "out.1", _norm(w, "out.0", x) if "out.0.weight" in w else x)
    if cell.layout.classes:
        return -(jax.nn.log_softmax(outputs) * jax.nn.one_hot(targets, outputs.shape[-1])).sum(-1).mean()
    return jnp.square(outputs[..., 0] - targets).mean()


def weights_of(network: baselines.Network) -> Weights:
    return {name: jnp.array(value.detach().numpy()) for name, value in network.named_parameters()}


def scanned_vmap(cell: Cell, models: int, steps: int) -> Callable[[], int]:
    """Return a function that takes `steps` steps of AdamW for a stack, and returns the model-steps taken."""

    def train(state: Any, inputs: Array, targets: Array) -> Any:
        def step(state: Any, _: None) -> tuple[Any, None]:
            w, exp_avg, exp_avg_sq, count, key = state
            key, step_key = jax.random.split(key)
            grads = jax.grad(loss, 1)(cell, w, inputs, targets, step_key)
            if cell["clip"]:
                norm = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in grads.values()))
                grads = {name: grad * jnp.minimum(1, cell["clip"] / (norm + 1e-6)) for name, grad in grads.items()}
            exp_avg = {name: 0.9 * exp_avg[name] + 0.1 * grads[name] for name in w}
            exp_avg_sq = {name: 0.999 * exp_avg_sq[name] + 0.001 * grads[name] ** 2 for name in w}
            step_size, unbias = 1e-4 / (1 - 0.9 ** (count + 1)), 1 / (1 - 0.999 ** (count + 1))
            w = {n: (1 - 1e-6) * w[n] - step_size * exp_avg[n] / (jnp.sqrt(exp_avg_sq[n] * unbias) + 1e-8) for n in w}
            return (w, exp_avg, exp_avg_sq, count + 1, key), None

        return jax.lax.scan(step, state, length=steps)[0]

    each = [weights_of(baselines.Network(cell, stacked=True)) for _ in range(models)]
    weights = jax.tree.map(lambda *values: jnp.stack(values), *each)
    moments = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    state = weights, *moments, jnp.zeros(models), jax.random.split(jax.random.key(0, impl="unsafe_rbg"), models)
    batch = [jnp.stack([tensor.numpy()] * models) for tensor in baselines.batch_of(cell, "cpu")[:2]]
    compiled = jax.jit(jax.vmap(train), donate_argnums=0)

    def advance() -> int:
        nonlocal state
        state = jax.block_until_ready(compiled(state, *batch))
        return models * steps

    return advance
