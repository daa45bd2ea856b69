"""Reads `eval --ablate`, and finds which heads a model has."""

import re
from typing import Any

from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.settings.setting import Setting, normalise_name
from fasticl.tasks.heads import Head

Ablation = tuple[Head, ...]  # the heads that are off together
_EACH = "each"


def name_of(ablation: Ablation) -> str:
    return "+".join(map(str, ablation)) or "none"


def heads_of(maps: list[Tensor]) -> list[Head]:
    return [Head(layer, index) for layer, heads in enumerate(maps) for index in range(heads.shape[1])]


def _read(text: str) -> Ablation:
    if text == "none":
        return ()
    matches = [re.fullmatch(r"l(\d{1,4})h(\d{1,4})", part.strip()) for part in text.split("+")]
    if not all(matches):
        raise SettingsError(
            f"--ablate {text}: name a head like L1H0, counting from 0, and join heads that go off together with +. "
            "`none` is the whole model, and `each` is that and every head in turn."
        )
    return tuple(sorted({Head(int(match[1]), int(match[2])) for match in matches if match}))


class Ablations:
    def __init__(self, given: Any) -> None:
        texts = [normalise_name(str(text)) for text in Setting("ablate", "text", "").values(given)]
        self._takes_each, self._named = _EACH in texts, [_read(text) for text in texts if text != _EACH]

    def of(self, heads: list[Head]) -> list[Ablation]:
        """Those that a model with these heads can have."""
        each: list[Ablation] = [(), *((head,) for head in heads)] if self._takes_each else []
        return [ablation for ablation in dict.fromkeys(each + self._named) if set(ablation) <= set(heads)]

    def check(self, models: list[list[Head]]) -> None:
        """Each must fit some model, of those with these heads."""
        if not (most := max(models, key=len)):
            raise SettingsError(
                "--ablate finds no head to switch off. It sees softmax attention over the tokens, but not linear "
                "attention, or weights that are divided by their sum only after they have been used."
            )
        for ablation in self._named:
            if not any(ablation in self.of(heads) for heads in models):
                raise SettingsError(f"No model has {name_of(ablation)}. The heads run from L0H0 to {most[-1]}.")
