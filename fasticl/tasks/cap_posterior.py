"""The Bayes posterior mean of a task under the uniform prior on a cap, which the paper leaves as intractable.

Without noise, the tasks that fit the examples form a smaller sphere, the cap cuts a smaller cap from it, and that
cap's mean is a one-dimensional integral. With noise, or where no task of the cap fits, it is estimated by
sequential Monte Carlo.
"""

import math

import torch
from torch import Tensor

from fasticl.tasks.baselines import least_squares, statistics
from fasticl_kernels.sphere import band_points, band_table

NOISE_FLOOR = 1e-4  # the variance that replaces zero noise where no task of the cap fits the examples
_RUNS = 4
_SHELL = 0.2  # particles move in a shell about the sphere, so that plain differences make symmetric proposals


def cap_posterior_mean(
    x: Tensor, y: Tensor, phi_deg: float, noise_var: float, seed: int = 0, particles: int | None = None
) -> Tensor:
    """Returns independent estimates [runs, count, dim] of w, from x [count, k, dim] and y [count, k].

    Their spread measures the Monte Carlo error.
    """
    mean, exact = _without_noise(x, y, math.radians(phi_deg))
    if noise_var and x.shape[1]:
        exact = torch.zeros_like(exact)
    runs = mean.expand(_RUNS, -1, -1).clone()
    generator = torch.Generator(x.device).manual_seed(seed)
    particles = particles or max(128, 16 * x.shape[2])
    for rows in (~exact).nonzero()[:, 0].split(max((1 << 20) // (_RUNS * particles * x.shape[2]), 1)):
        if len(rows):
            gram, moment = (part.repeat_interleave(_RUNS, 0) for part in statistics(x[rows], y[rows]))
            estimates = _tempered(gram, moment, phi_deg, max(noise_var, NOISE_FLOOR), particles, generator)
            runs[:, rows] = estimates.unflatten(0, (len(rows), _RUNS)).transpose(0, 1)
    return runs


def _without_noise(x: Tensor, y: Tensor, phi: float) -> tuple[Tensor, Tensor]:
    """Returns the exact posterior mean, and whether it is valid, which needs a task of the cap that fits exactly."""
    x, centre = x.double(), least_squares(x, y)
    free, length = x.shape[2] - x.shape[1], centre.square().sum(1)
    fits = ((x * centre[:, None]).sum(2) - y).square().sum(1) < 1e-8
    if free <= 0:
        return centre, fits & ((length - 1).abs() < 1e-3) & (centre[:, 0] >= math.cos(phi) - 1e-6)
    pole = (torch.arange(x.shape[2], device=x.device) == 0).double()
    towards = pole - least_squares(x, x[..., 0])  # the part of the pole that the examples leave open
    reach, radius = towards.norm(dim=1).clamp(min=1e-12), (1 - length).clamp(min=1e-24).sqrt()
    lowest = (math.cos(phi) - centre[:, 0]) / (radius * reach)  # the least cosine to `towards` inside the cap
    if free == 1:  # two tasks fit
        mean_cosine = (lowest > -1).double()
    else:
        middles = (torch.arange(2048, device=x.device) + 0.5) / 2048
        angle = lowest.clamp(-1, 1 - 1e-12).acos()[:, None] * middles
        mean_cosine = (((free - 2) * angle.sin().log()).softmax(1) * angle.cos()).sum(1)
    return centre + (radius * mean_cosine / reach)[:, None] * towards, fits & (length <= 1 + 1e-6) & (
        lowest <= 1 + 1e-6
    )


def _tempered(
    gram: Tensor, moment: Tensor, phi_deg: float, noise_var: float, particles: int, generator: torch.Generator
) -> Tensor:
    """Estimates each row's posterior mean by sequential Monte Carlo with a tempered likelihood.

    Each round raises the inverse temperature, resamples the row's particles, and moves them by Metropolis steps.
    """
    (count, dim), device = moment.shape, moment.device
    table = band_table(dim, 0.0, phi_deg).to(device)
    uniform = torch.rand(count * particles, generator=generator, device=device).clamp(1e-7, 1 - 1e-7)
    start = band_points(table, uniform, torch.randn(count * particles, dim - 1, generator=generator, device=device))
    thickness = _SHELL * math.sin(math.radians(min(phi_deg, 90))) / math.sqrt(dim)

    def normal_noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).double()

    def uniform_noise(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=device).double()

    def evaluate(v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the direction, negative log-likelihood and log prior of each point of [count, dim, particles]."""
        length = v.square().sum(1).sqrt()
        w = v / length[:, None]
        misfit = (torch.baddbmm(moment[..., None], gram, w, beta=-2) * w).sum(1) / (2 * noise_var)
        prior = -0.5 * (length.log() / thickness).square() - dim * length.log()
        return w, misfit, prior.masked_fill(w[:, 0] < math.cos(math.radians(phi_deg)) - 1e-7, -math.inf)

    v = start.view(count, particles, dim).mT.double() * (thickness * normal_noise(count, 1, particles)).exp()
    inverse_temperature, means = torch.zeros(count, 1, dtype=torch.float64, device=device), torch.empty_like(moment)
    rows = torch.arange(count, device=device)
    while len(rows):
        w, misfit, prior = evaluate(v)
        # A rise of 1 / (spread of the misfit) leaves about half of the population effective.
        rise = torch.minimum(
            1 - inverse_temperature, torch.maximum(1 / misfit.std(1, keepdim=True), 0.1 * inverse_temperature)
        )
        inverse_temperature = inverse_temperature + rise
        quantiles = (torch.arange(particles, device=device) + uniform_noise(len(rows), 1)) / particles
        chosen = torch.searchsorted((-rise * misfit).softmax(1).cumsum(1), quantiles).clamp(max=particles - 1)
        chosen = chosen[:, torch.randperm(particles, generator=generator, device=device)]
        v, w = (points.gather(2, chosen[:, None].expand_as(v)) for points in (v, w))
        misfit, prior = misfit.gather(1, chosen), prior.gather(1, chosen)
        total, moves = torch.zeros_like(moment), 2 + dim
        for _ in range(moves):  # differential evolution: a step is a random multiple of two others' difference
            a, b = (1 + torch.randperm(particles - 1, generator=generator, device=device)[:2]).tolist()
            scale = (0.3 - 2.5 * uniform_noise(len(rows), 1, particles)).exp()
            proposal = v + scale * (v.roll(a, 2) - v.roll(b, 2))
            new_w, new_misfit, new_prior = evaluate(proposal)
            accept = uniform_noise(len(rows), particles).log() < new_prior - prior - inverse_temperature * (
                new_misfit - misfit
            )
            v, w = torch.where(accept[:, None], proposal, v), torch.where(accept[:, None], new_w, w)
            misfit, prior = torch.where(accept, new_misfit, misfit), torch.where(accept, new_prior, prior)
            total += w.mean(2)
        unfinished = inverse_temperature[:, 0] < 1 - 1e-12
        means[rows] = total / moves
        rows, v, inverse_temperature, gram, moment = (
            tensor[unfinished] for tensor in (rows, v, inverse_temperature, gram, moment)
        )
    return means
