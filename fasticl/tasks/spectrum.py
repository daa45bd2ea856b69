"""The variances that `--spectrum` gives to the coordinates of a regression task's inputs."""

from functools import lru_cache

from fasticl.errors import SettingsError
from fasticl.settings.setting import Setting, normalise_name

_POWER = Setting("spectrum", "real", 0, low=0, high=100)
_VARIANCE = Setting("spectrum", "real", 1, low=0, high=1e6)


@lru_cache(maxsize=256)
def variances(spectrum: str, dim: int) -> tuple[float, ...]:
    """Returns the variance of each coordinate. With `power:A`, coordinate k has the variance k^-A."""
    text = normalise_name(spectrum)
    if text == "flat":
        return (1.0,) * dim
    if text.startswith("power:"):
        power = _POWER.one(text.removeprefix("power:"))
        return tuple(rank**-power for rank in range(1, dim + 1))
    if text.count("/") != dim - 1:
        raise SettingsError(
            f"--spectrum {spectrum}: write flat, power:A, or a variance for each of the {dim} dimensions with / "
            "between them, like 4/3/2/1. Commas sweep several spectra."
        )
    return tuple(_VARIANCE.one(part) for part in text.split("/"))
