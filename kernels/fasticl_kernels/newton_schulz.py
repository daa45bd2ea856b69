"""Muon's Newton-Schulz iteration (Jordan et al. 2024), apart from its kernel, so that the optimiser can use it."""

import torch
from torch import Tensor

STEPS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
LEAST_NORM = 1e-7
RATE_SCALE = 0.2  # times the root of a matrix's longer side, which gives its step the size of AdamW's


def orthogonalise_reference(x: Tensor) -> Tensor:
    """The definition of `orthogonalise`: each matrix of x [M, K, rows, columns], its singular values taken near 1."""
    if x.shape[2] < x.shape[3]:
        return orthogonalise_reference(x.mT).mT
    tall = (x / x.norm(dim=(2, 3), keepdim=True).clamp(min=LEAST_NORM)).flatten(0, 1)
    for _ in range(STEPS):
        gram = tall.mT @ tall
        tall = torch.baddbmm(tall, tall, torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), beta=LINEAR)
    return tall.unflatten(0, x.shape[:2])
