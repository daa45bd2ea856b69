"""Uniform points on a band of the unit sphere. The pole is the first axis, and a cap is a band from 0."""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

KNOTS = 2049
LOGIT_LIMIT = 17.0  # a 23-bit uniform has |logit| below 16.7


@lru_cache(maxsize=1024)
def band_table(dim: int, low_deg: float, high_deg: float) -> Tensor:
    """[KNOTS] polar angles in radians: the band's quantile function, at evenly spaced logits of probability.

    The angle's density is sin^(dim - 2). It is integrated over the band alone, scaled by its largest value
    there, because a band can be 1e-170 of the sphere. In the logit the quantiles stay smooth out to both
    edges, so linear interpolation is right in the tails too. The result is cached: do not write to it.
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
    """[..., n, dim] unit vectors from table [..., KNOTS], uniform [..., n] and normal [..., n, dim - 1]."""
    place = ((uniform / (1 - uniform)).log() + LOGIT_LIMIT) * ((KNOTS - 1) / (2 * LOGIT_LIMIT))
    knot = place.long()
    angle = torch.lerp(table.gather(-1, knot), table.gather(-1, knot + 1), place - knot)[..., None]
    return torch.cat([angle.cos(), angle.sin() * normal / normal.norm(dim=-1, keepdim=True)], dim=-1)
