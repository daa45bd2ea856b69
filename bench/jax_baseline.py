"""The models of bench/torch_models.py in JAX, with vmap over the stack and scan over the steps, all under jit."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench import baselines
from bench.torch_models import attention_bias
from bench.workloads import shared_prefix
from fasticl.grid.cell import Cell
from fasticl_kernels import newton_schulz

Weights = dict[str, Array]  # with fasticl's names and shapes
Drop = Callable[[Array], Array]
# Maps a state [B, ...] and sequences [T, B, ...] to the last state and the outputs [T, B, ...].
Recurrence = Callable[[Array, tuple[Array, ...]], tuple[Array, Array]]


def _linear(w: Weights, name: str, x: Array) -> Array:
    y = x.reshape(-1, x.shape[-1]) @ w[f"{name}.weight"].T
    return y.reshape(*x.shape[:-1], -1) + w.get(f"{name}.bias", 0)


def _norm(w: Weights, name: str, x: Array) -> Array:
    """Apply the LayerNorm of this name, if the model has one."""
    if f"{name}.weight" not in w:
        return x
    centred = x - x.mean(-1, keepdims=True)
    scale = jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)
    return centred * scale * w[f"{name}.weight"] + w[f"{name}.bias"]


class JaxNetwork:
    """The loss of a cell's model on a batch from `baselines.batch_of`."""

    def __init__(self, cell: Cell) -> None:
        self.cell, self.sharing = cell, shared_prefix(cell)
        self.read = slice(None) if self.sharing else cell.layout.read

    def loss(self, w: Weights, inputs: Array, targets: Array, shares: Array, key: Array) -> Array:
        """Return one model's loss. `key` seeds its dropout."""
        cell = self.cell
        rate, keys = cell.settings.get("dropout", 0), iter(jax.random.split(key, 1 + 3 * cell["layers"]))

        def drop(x: Array) -> Array:
            return jnp.where(jax.random.bernoulli(next(keys), 1 - rate, x.shape), x / (1 - rate), 0) if rate else x

        def block(layer: int) -> Weights:
            return {name.removeprefix(f"blocks.{layer}."): w[name] for name in w if name.startswith(f"blocks.{layer}.")}

        if cell.layout.symbols:
            x = (w["embed.weight"].T + w["embed.bias"] if "embed.bias" in w else w["embed.weight"])[inputs]
        else:
            x = _linear(w, "embed", inputs)
        if cell["model"] == "transformer":
            position = w["position"]
            if self.sharing:
                prefix, query = jnp.split(position, [self.sharing.prefix])
                position = jnp.concatenate([prefix, jnp.tile(query, (self.sharing.queries, 1))])
            x = drop(x + position) if cell["embed_dropout"] else x + position
            for layer in range(cell["layers"]):
                x = self._transformer(block(layer), x, layer, drop)
        else:
            x = x.swapaxes(0, 1)  # a scan runs along the first axis
            for layer in range(cell["layers"]):
                x = (self._mamba if cell["model"] == "mamba" else self._lstm)(block(layer), x)
            x = x[self.read].swapaxes(0, 1)
        outputs = _linear(w, "readout", _norm(w, "norm", x))
        if cell.layout.classes:
            losses = -(jax.nn.log_softmax(outputs) * jax.nn.one_hot(targets, outputs.shape[-1])).sum(-1)
        else:
            losses = jnp.square(outputs - targets.reshape(outputs.shape)).mean(-1)
        return (losses * shares).sum()

    def _attend_with_prefix(self, q: Array, k: Array, v: Array, bias: Any) -> Array:
        """Let the prefix attend to itself, and each query to the prefix and to itself. `q` is already scaled."""
        assert self.sharing
        prefix, length, queries = self.sharing
        (prefix_q, q), (prefix_k, k), (prefix_v, v) = (jnp.split(x, [prefix], 2) for x in (q, k, v))
        first = jax.nn.softmax(prefix_q @ prefix_k.mT + bias[..., :prefix, :prefix]) @ prefix_v
        q, k, v = (x.reshape(*x.shape[:2], queries, length, -1) for x in (q, k, v))
        scores = jnp.concatenate([jnp.einsum("bhqtd,bhsd->bhqts", q, prefix_k), q @ k.mT], -1)
        to_prefix, to_own = jnp.split(jax.nn.softmax(scores + bias[:, :, None, prefix:]), [prefix], -1)
        rest = jnp.einsum("bhqts,bhsd->bhqtd", to_prefix, prefix_v) + to_own @ v
        return jnp.concatenate([first, rest.reshape(*first.shape[:2], queries * length, -1)], 2)

    def _transformer(self, w: Weights, x: Array, layer: int, drop: Drop) -> Array:
        cell, qkv = self.cell, _linear(w, "qkv", _norm(w, "attention_norm", x))
        q, k, v = qkv.reshape(*x.shape[:2], 3, cell["heads"], -1).transpose(2, 0, 3, 1, 4)
        q, bias = q / math.sqrt(q.shape[-1]), attention_bias(cell, layer).numpy()
        if layer == cell["layers"] - 1:
            x, q, bias = x[:, self.read], q[:, :, self.read], bias[:, :, self.read]
        mixed = self._attend_with_prefix(q, k, v, bias) if self.sharing else drop(jax.nn.softmax(q @ k.mT + bias)) @ v
        x = x + drop(_linear(w, "mix", mixed.transpose(0, 2, 1, 3).reshape(x.shape)))
        activation: Any = jax.nn.gelu if cell["activation"] == "gelu" else jax.nn.relu
        return x + drop(_linear(w, "down", activation(_linear(w, "up", _norm(w, "mlp_norm", x)))))

    def _recur(self, recurrence: Recurrence, shape: tuple[int, ...], *sequences: Array) -> Array:
        """Run a recurrence from a zero state of this shape. Each query starts from the state that its prefix left."""
        batch = sequences[0].shape[1]
        if not self.sharing:
            return recurrence(jnp.zeros((batch, *shape)), sequences)[1]
        prefix, length, queries = self.sharing
        state, first = recurrence(jnp.zeros((batch, *shape)), tuple(x[:prefix] for x in sequences))
        abreast = (x[prefix:].reshape(queries, length, batch, -1).swapaxes(0, 1) for x in sequences)
        state = jnp.tile(state, (queries, 1, 1))
        _, rest = recurrence(state, tuple(x.reshape(length, queries * batch, -1) for x in abreast))
        rest = rest.reshape(length, queries, batch, -1).swapaxes(0, 1)
        return jnp.concatenate([first, rest.reshape(queries * length, batch, -1)])

    def _mamba(self, w: Weights, x: Array) -> Array:
        taps, rank, A = self.cell["conv"], w["mixer.dt_proj.weight"].shape[1], -jnp.exp(w["mixer.A_log"].T)

        def convolve(before: Array, sequences: tuple[Array, ...]) -> tuple[Array, Array]:
            padded, tokens = jnp.concatenate([before.swapaxes(0, 1), *sequences]), len(sequences[0])
            terms = (padded[i : i + tokens] * w["mixer.conv1d.weight"][:, 0, i] for i in range(taps))
            return padded[tokens:].swapaxes(0, 1), sum(terms, w["mixer.conv1d.bias"])

        def token(state: Array, now: tuple[Array, ...]) -> tuple[Array, Array]:
            dt, drive, B, C = now
            state = jnp.exp(dt[:, None] * A) * state + B[..., None] * drive[:, None]
            return state, (state * C[..., None]).sum(1)

        u, z = jnp.split(_linear(w, "mixer.in_proj", _norm(w, "norm", x)), 2, -1)
        u = jax.nn.silu(self._recur(convolve, (taps - 1, u.shape[2]), u))
        low_rank, B, C = jnp.split(_linear(w, "mixer.x_proj", u), [rank, rank + len(A)], -1)
        dt = jax.nn.softplus(_linear(w, "mixer.dt_proj", low_rank))
        y = self._recur(partial(jax.lax.scan, token), A.shape, dt, dt * u, B, C)
        y = _linear(w, "mixer.out_proj", (y + w["mixer.D"] * u) * jax.nn.silu(z))
        return x + y if self.cell["block"] == "residual" else y

    def _lstm(self, w: Weights, x: Array) -> Array:
        def token(before: tuple[Array, Array], gates: Array) -> tuple[tuple[Array, Array], Array]:
            gates = gates + before[0] @ w["rnn.weight_hh_l0"].T
            input_gate, forget_gate, cell_gate, output_gate = jnp.split(gates, 4, -1)
            memory = jax.nn.sigmoid(forget_gate) * before[1] + jax.nn.sigmoid(input_gate) * jnp.tanh(cell_gate)
            hidden = jax.nn.sigmoid(output_gate) * jnp.tanh(memory)
            return (hidden, memory), hidden

        def scan(state: Array, sequences: tuple[Array, ...]) -> tuple[Array, Array]:
            last, outputs = jax.lax.scan(token, (state[:, 0], state[:, 1]), sequences[0])
            return jnp.stack(last, 1), outputs

        from_input = {"in.weight": w["rnn.weight_ih_l0"], "in.bias": w["rnn.bias_ih_l0"] + w["rnn.bias_hh_l0"]}
        return self._recur(scan, (2, x.shape[2]), _linear(from_input, "in", x))


def _orthogonalised(matrices: list[Array]) -> list[Array]:
    """Apply Muon's Newton-Schulz iteration to matrices that have one shape up to transposition."""
    is_wide = [matrix.shape[0] < matrix.shape[1] for matrix in matrices]
    tall = jnp.stack([matrix.T if wide else matrix for matrix, wide in zip(matrices, is_wide)])
    tall /= jnp.maximum(jnp.linalg.norm(tall, axis=(1, 2), keepdims=True), newton_schulz.MIN_NORM)
    for _ in range(newton_schulz.STEPS):
        gram = tall.mT @ tall
        tall = newton_schulz.LINEAR * tall + tall @ (newton_schulz.CUBIC * gram + newton_schulz.QUINTIC * (gram @ gram))
    return [matrix.T if wide else matrix for matrix, wide in zip(tall, is_wide)]


def _update(
    cell: Cell, w: Weights, grads: Weights, mean: Weights, square: Weights, count: Array
) -> tuple[Weights, ...]:
    """Return the weights and the two moments after step number `count` of the cell's optimiser, counted from 1."""
    beta1, beta2 = cell["beta1"], cell["beta2"]
    if cell["clip"]:
        norm = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in grads.values()))
        grads = {name: grad * jnp.minimum(1, cell["clip"] / (norm + 1e-6)) for name, grad in grads.items()}
    mean = {name: beta1 * mean[name] + (1 - beta1) * grads[name] for name in mean}
    square = {name: beta2 * square[name] + (1 - beta2) * grads[name] ** 2 for name in square}
    unbias1, unbias2 = 1 / (1 - beta1**count), 1 / (1 - beta2**count)
    updates = {name: unbias1 * mean[name] / (jnp.sqrt(unbias2 * square[name]) + cell["eps"]) for name in square}
    for group in baselines.muon_groups(cell):
        directions = _orthogonalised([beta1 * mean[name] + (1 - beta1) * grads[name] for name in group])
        size = newton_schulz.LR_SCALE * math.sqrt(max(w[group[0]].shape))
        updates |= {name: size * direction for name, direction in zip(group, directions)}
    kept = 1 - cell["lr"] * cell["weight_decay"]
    return {name: kept * w[name] - cell["lr"] * updates[name] for name in w}, mean, square


class ScannedVmap:
    """Trains a stack of `models` with the cell's optimiser, `steps` steps at a time."""

    def __init__(self, cell: Cell, models: int, steps: int) -> None:
        network = JaxNetwork(cell)

        def train(state: Any, *batch: Array) -> Any:
            def step(state: Any, _: None) -> tuple[Any, None]:
                w, mean, square, count, key = state
                key, step_key = jax.random.split(key)
                grads = jax.grad(network.loss)(w, *batch, step_key)
                return (*_update(cell, w, grads, mean, square, count + 1), count + 1, key), None

            return jax.lax.scan(step, state, length=steps)[0]

        weights = {name: jnp.array(value.numpy()) for name, value in baselines.initial_weights(cell, models).items()}
        by_muon = {name for group in baselines.muon_groups(cell) for name in group}
        mean = {name: jnp.zeros_like(value) for name, value in weights.items()}
        square = {name: jnp.zeros_like(value) for name, value in weights.items() if name not in by_muon}
        keys = jax.random.split(jax.random.key(0, impl="unsafe_rbg"), models)
        self.state = weights, mean, square, jnp.zeros(models), keys
        self.batch = [jnp.stack([tensor.numpy()] * models) for tensor in baselines.batch_of(cell, "cpu")]
        self.compiled, self.model_steps = jax.jit(jax.vmap(train), donate_argnums=0), models * steps

    def advance(self) -> int:
        """Take the next steps, and return the model-steps taken."""
        self.state = jax.block_until_ready(self.compiled(self.state, *self.batch))
        return self.model_steps
