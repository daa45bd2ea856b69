"""Muon's Newton-Schulz iteration (Jordan et al. 2024), kept apart from its kernel so that optimisers can import it."""

import torch
from torch import Tensor

STEPS = 5
LINEAR, CUBIC, QUINTIC = 3.4445, -4.775, 2.0315
MIN_NORM = 1e-7
LR_SCALE = 0.2  # times sqrt(a matrix's longer side), this makes Muon's update about as large as AdamW's


def orthogonalise_reference(x: Tensor) -> Tensor:
    """The reference implementation of `muon.orthogonalise`, for matrices x [M, K, rows, columns]."""
    if x.shape[2] < x.shape[3]:
        return orthogonalise_reference(x.mT).mT
    tall = (x / x.norm(dim=(2, 3), keepdim=True).clamp(min=MIN_NORM)).flatten(0, 1)
    for _ in range(STEPS):
        gram = tall.mT @ tall
        tall = torch.baddbmm(tall, tall, torch.baddbmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC), beta=LINEAR)
    return tall.unflatten(0, x.shape[:2])
