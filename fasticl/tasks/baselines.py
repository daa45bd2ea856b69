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
    gram, moment = statistics(x, y)
    return torch.linalg.solve(gram + penalty * torch.eye(x.shape[2], device=x.device), moment[..., None])[..., 0]


def statistics(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Returns G = X'X and b = X'y. The squared error of w is w'Gw - 2b'w, plus a constant."""
    x = x.double()
    return x.mT @ x, (x * y[..., None]).sum(1)


def dmmse(x: Tensor, y: Tensor, pool: Tensor, noise_var: float) -> Tensor:
    """Returns the posterior mean over a finite pool [n, dim]. Without noise, that is the best-fitting task."""
    if not x.shape[1]:
        return pool.double().mean(0).expand(len(x), -1)
    gram, moment = statistics(x, y)
    row, column = torch.triu_indices(x.shape[2], x.shape[2], device=x.device)
    features = torch.cat([gram[:, row, column] * torch.where(row == column, -0.5, -1.0), moment], dim=1)
    features /= max(noise_var, 1e-12)  # the log-likelihood is their product with the members' features
    size = max((1 << 18 if x.device.type == "cpu" else 1 << 22) // max(features.shape), 64)  # to fit a CPU's cache
    peak, total, mean = (moment.new_full((len(x), 1), value) for value in (-math.inf, 0, 0))
    buffer = features.new_empty(len(x) * min(size, len(pool)))  # fresh memory would cost more than the product
    for part in pool.split(size):
        part, log_likelihood = part.double(), buffer[: len(x) * len(part)].view(len(x), -1)
        torch.mm(features, torch.cat([part.T[row] * part.T[column], part.T]), out=log_likelihood)
        if noise_var:
            highest = peak.maximum(log_likelihood.amax(1, keepdim=True))
            weights, fade = log_likelihood.sub_(highest).clamp_(min=-100).exp_(), (peak - highest).exp()
            peak, total, mean = highest, fade * total + weights.sum(1, keepdim=True), fade * mean + weights @ part
        else:
            member = _argmax(log_likelihood)
            highest = log_likelihood.gather(1, member[:, None])
            peak, mean = peak.maximum(highest), part[member].where(highest > peak, mean)
    return mean / total if noise_var else mean


def _argmax(values: Tensor) -> Tensor:
    """Returns the index of each row's largest value. On a CPU, NumPy finds it several times faster than PyTorch."""
    return torch.from_numpy(values.numpy().argmax(1)) if values.device.type == "cpu" else values.argmax(1)


def nearest_in_cap(w: Tensor, phi_deg: float) -> Tensor:
    """Returns the point of the cap that is nearest to the true weights w, which is the bound of Goddard et al."""
    w = w.double()
    off_pole = w[:, 1:].norm(dim=1, keepdim=True)
    angle = torch.atan2(off_pole, w[:, :1]).clamp(max=math.radians(phi_deg))
    first_other_axis = torch.arange(w.shape[1] - 1, device=w.device) == 0  # at a pole, any direction is as near
    return torch.cat(
        [angle.cos(), angle.sin() * torch.where(off_pole > 0, w[:, 1:] / off_pole, first_other_axis.double())], dim=1
    )
