"""Parses `eval --ablate`, and matches its values to the attention heads that each model has."""

import re
from typing import Any

from torch import Tensor

from fasticl.errors import SettingsError
from fasticl.settings.setting import Setting, normalise_name
from fasticl.tasks.heads import Head

Ablation = tuple[Head, ...]  # the heads that are switched off together
_EACH = "each"


def name_of(ablation: Ablation) -> str:
    return "+".join(map(str, ablation)) or "none"


def heads_of(maps: list[Tensor]) -> list[Head]:
    """Lists the heads of a model, from its attention maps [B, heads, T, T]."""
    return [Head(layer, index) for layer, heads in enumerate(maps) for index in range(heads.shape[1])]


def _parse_ablation(text: str) -> Ablation:
    """Parses one value of `--ablate`, such as `l0h1+l1h0` or `none`, in lower case."""
    if text == "none":
        return ()
    matches = [re.fullmatch(r"l(\d{1,4})h(\d{1,4})", part.strip()) for part in text.split("+")]
    if not all(matches):
        raise SettingsError(
            f"--ablate {text}: name a head like L1H0, counting from 0, and join heads with + to ablate them together. "
            "`none` is the intact model, and `each` is the intact model followed by every head in turn."
        )
    return tuple(sorted({Head(int(match[1]), int(match[2])) for match in matches if match}))


class Ablations:
    """The values of `--ablate`."""

    def __init__(self, given: Any) -> None:
        texts = [normalise_name(str(text)) for text in Setting("ablate", "text", "").values(given)]
        self._takes_each, self._named = _EACH in texts, [_parse_ablation(text) for text in texts if text != _EACH]

    def of(self, heads: list[Head]) -> list[Ablation]:
        """Returns the ablations that apply to a model with these heads."""
        each: list[Ablation] = [(), *((head,) for head in heads)] if self._takes_each else []
        return [ablation for ablation in dict.fromkeys(each + self._named) if set(ablation) <= set(heads)]

    def check(self, models: list[list[Head]]) -> None:
        """Raises SettingsError unless each named ablation applies to some model. `models` lists each one's heads."""
        if not (most := max(models, key=len)):
            raise SettingsError(
                "--ablate finds no head to switch off. It sees softmax attention over the tokens, but not linear "
                "attention, or weights that are divided by their sum only after they have been used."
            )
        for ablation in self._named:
            if not any(ablation in self.of(heads) for heads in models):
                raise SettingsError(f"No model has {name_of(ablation)}. The heads run from L0H0 to {most[-1]}.")
