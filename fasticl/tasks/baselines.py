"""The baselines of the linear regression tasks, which estimate the weights w for a batch of prompts.

x is [count, k, dim] and y is [count, k], for the k examples before the query. An estimate is [count, dim], in fp64.
"""

import math

import torch
from torch import Tensor


def least_squares(x: Tensor, y: Tensor) -> Tensor:
    """Returns the minimum-norm least-squares solution."""
    if not x.shape[1]:
        return x.new_zeros(len(x), x.shape[2], dtype=torch.float64)
    inverse = torch.linalg.pinv(x.double().cpu()).to(x.device)  # CUDA would run the SVDs one at a time
    return (inverse @ y.double()[..., None])[..., 0]


def ridge(x: Tensor, y: Tensor, penalty: float) -> Tensor:
    """Returns the posterior mean under a Gaussian prior, if `penalty` is the noise variance over the prior's."""
    if not penalty:
        return least_squares(x, y)
    gram, moment = statistics(x, y)
    return torch.linalg.solve(gram + penalty * torch.eye(x.shape[2], device=x.device), moment[..., None])[..., 0]


def statistics(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Returns G = X'X and b = X'y. The squared error of w is w'Gw - 2b'w, plus a constant."""
    x = x.double()
    return x.mT @ x, (x * y[..., None]).sum(1)


def dmmse(x: Tensor, y: Tensor, pool: Tensor, noise_var: float) -> Tensor:
    """Returns the posterior mean over a finite pool [n, dim]. Without noise, that is the best-fitting task."""
    gram, moment = statistics(x, y)
    features = torch.cat([gram.flatten(1), -2 * moment], dim=1) / (-2 * max(noise_var, 1e-12))
    log_masses, means = [], []
    for part in pool.double().split(max((1 << 22) // max(features.shape), 1)):
        log_likelihood = features @ torch.cat([(part[:, :, None] * part[:, None]).flatten(1), part], dim=1).T
        log_masses.append(log_likelihood.logsumexp(1))
        means.append(log_likelihood.softmax(1) @ part)
    return (torch.stack(log_masses).softmax(0)[..., None] * torch.stack(means)).sum(0)


def nearest_in_cap(w: Tensor, phi_deg: float) -> Tensor:
    """Returns the point of the cap that is nearest to the true weights w, which is the bound of Goddard et al."""
    w = w.double()
    off_pole = w[:, 1:].norm(dim=1, keepdim=True)
    angle = torch.atan2(off_pole, w[:, :1]).clamp(max=math.radians(phi_deg))
    first_other_axis = torch.arange(w.shape[1] - 1, device=w.device) == 0  # at a pole, any direction is as near
    return torch.cat(
        [angle.cos(), angle.sin() * torch.where(off_pole > 0, w[:, 1:] / off_pole, first_other_axis.double())], dim=1
    )
