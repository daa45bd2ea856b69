"""The `hybrid` architecture, which mixes layers of different kinds."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

from fasticl.errors import SettingsError
from fasticl.models.layers import Attention, DeltaNet, Gru, Lstm, Mamba, Mamba2
from fasticl.models.sequence import Initialiser, SequenceModel, normal
from fasticl.models.transformer import add_positions
from fasticl.tasks.prompts import Layout

_LAYERS = {
    "attention": Attention,
    "mamba": Mamba,
    "mamba2": Mamba2,
    "deltanet": DeltaNet,
    "lstm": Lstm,
    "gru": Gru,
}


class Hybrid(SequenceModel):
    """Repeats the pattern `blocks`, such as "mamba+attention", until the model has `layers` layers."""

    def __init__(
        self, layout: Layout, blocks: str, layers: int, width: int, heads: int, mlp_ratio: int, positions: str,
        embed_std: float, state: int, conv: int, expand: int, read_in: str, read_out: str,
    ) -> None:  # fmt: skip
        pattern = blocks.split("+")
        if len(pattern) > layers:
            raise SettingsError(f"--blocks {blocks} has {len(pattern)} layers. Give --layers {len(pattern)} or more.")
        options = dict[str, Any](width=width, heads=heads, mlp_ratio=mlp_ratio, state=state, conv=conv, expand=expand)
        options["positions"] = positions if positions.startswith(("rope", "alibi")) else "none"
        modules = []
        for kind in itertools.islice(itertools.cycle(pattern), layers):
            accepted = inspect.signature(_LAYERS[kind]).parameters
            modules.append(_LAYERS[kind](**{name: options[name] for name in accepted}))
        super().__init__(layout, width, modules, "layer", read_in, read_out)
        add_positions(self, positions)
        self.embed_std = embed_std
        self.compiles = set(pattern) <= {"attention", "mamba2"}
        per_token = width * (24 + 4 * mlp_ratio + 2 * width // heads + expand * (14 + 4 * state))
        self.activations = layers * layout.tokens * (per_token + 5 * heads * layout.tokens)

    def initialisers(self) -> Iterator[Initialiser]:
        yield from self._embed_initialisers(
            normal(self.embed_std if self.layout.symbols else self.layout.features**-0.5)
        )
        if self.position is not None:
            yield Initialiser(self.position, normal(self.embed_std))
        yield from self._body_initialisers()
