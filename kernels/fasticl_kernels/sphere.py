"""Samples uniform points on a band of the unit sphere.

A band is the set of points whose angle from the pole, the first axis, lies in a range. A cap is a band whose range
starts at 0.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

KNOTS = 2049
LOGIT_LIMIT = 17.0  # a 23-bit uniform has |logit| below 16.7


@lru_cache(maxsize=1024)
def band_table(dim: int, low_deg: float, high_deg: float) -> Tensor:
    """Tabulates the quantile function of the polar angle of a uniform point on a band.

    The angle's density is proportional to sin^(dim - 2). It is integrated over the band only, and scaled by its largest
    value there, because a band can be as little as 1e-170 of the sphere. The quantiles are tabulated at evenly spaced
    logits of probability. They are smooth in the logit up to both edges of the band, so linear interpolation is
    accurate in the tails too.

    Args:
        dim: The dimension of the space, at least 2.
        low_deg: The smallest angle from the pole, in degrees.
        high_deg: The largest angle from the pole, in degrees.

    Returns:
        Angles in radians, [KNOTS] fp32. The tensor is cached, so do not modify it.

    Raises:
        ValueError: Unless dim >= 2 and 0 <= low_deg < high_deg <= 180.
    """
    if dim < 2 or not 0 <= low_deg < high_deg <= 180:
        raise ValueError(f"A band needs dim >= 2 and 0 <= low < high <= 180, not {dim}, {low_deg}, {high_deg}.")
    low, high = math.radians(low_deg), math.radians(high_deg)
    edges = low + (high - low) * np.sin(np.linspace(0, math.pi / 2, 2**15 + 1)) ** 2  # finest at the ends
    log_density = (dim - 2) * np.log(np.sin((edges[1:] + edges[:-1]) / 2))
    mass = np.maximum(np.exp(log_density - log_density.max()) * np.diff(edges), 1e-300)
    logit = np.log(mass.cumsum()[:-1]) - np.log(mass[::-1].cumsum()[::-1][1:])
    return torch.from_numpy(np.interp(np.linspace(-LOGIT_LIMIT, LOGIT_LIMIT, KNOTS), logit, edges[1:-1])).float()


def band_points(table: Tensor, uniform: Tensor, normal: Tensor) -> Tensor:
    """Returns unit vectors [..., n, dim] that are uniform on the band of `table` [..., KNOTS].

    `uniform` [..., n] selects the polar angle, and `normal` [..., n, dim - 1] the direction around the pole.
    """
    position = ((uniform / (1 - uniform)).log() + LOGIT_LIMIT) * ((KNOTS - 1) / (2 * LOGIT_LIMIT))
    knot = position.long()
    angle = torch.lerp(table.gather(-1, knot), table.gather(-1, knot + 1), position - knot)[..., None]
    return torch.cat([angle.cos(), angle.sin() * normal / normal.norm(dim=-1, keepdim=True)], dim=-1)
