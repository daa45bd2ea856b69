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

NOISE_FLOOR = 1e-4  # stands in for zero noise where no task of the cap fits the examples
_RUNS = 4
_SHELL = 0.2  # particles move in a shell about the sphere, so that plain differences make symmetric proposals


def cap_posterior_mean(
    x: Tensor, y: Tensor, phi_deg: float, noise_var: float, seed: int = 0, particles: int | None = None
) -> Tensor:
    """[runs, count, dim]: independent estimates from x [count, k, dim] and y [count, k]. Their spread is the error."""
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
    """The exact mean, and whether some task of the cap fits the examples, without which it means nothing."""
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
    """One population for each row, taken from the prior to the posterior by reweighting, resampling and moving."""
    (count, dim), device = moment.shape, moment.device
    table = band_table(dim, 0.0, phi_deg).to(device)
    uniform = torch.rand(count * particles, generator=generator, device=device).clamp(1e-7, 1 - 1e-7)
    start = band_points(table, uniform, torch.randn(count * particles, dim - 1, generator=generator, device=device))
    thickness = _SHELL * math.sin(math.radians(min(phi_deg, 90))) / math.sqrt(dim)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device).double()

    def chance(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, device=device).double()

    def judge(v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For points [count, dim, particles]: the direction, its misfit, and the log prior of the point."""
        length = v.square().sum(1).sqrt()
        w = v / length[:, None]
        misfit = (torch.baddbmm(moment[..., None], gram, w, beta=-2) * w).sum(1) / (2 * noise_var)
        prior = -0.5 * (length.log() / thickness).square() - dim * length.log()
        return w, misfit, prior.masked_fill(w[:, 0] < math.cos(math.radians(phi_deg)) - 1e-7, -math.inf)

    v = start.view(count, particles, dim).mT.double() * (thickness * noise(count, 1, particles)).exp()
    heat, done = torch.zeros(count, 1, dtype=torch.float64, device=device), torch.empty_like(moment)
    rows = torch.arange(count, device=device)
    while len(rows):
        w, misfit, prior = judge(v)
        # A rise of 1 / (spread of the misfit) leaves about half of the population effective.
        rise = torch.minimum(1 - heat, torch.maximum(1 / misfit.std(1, keepdim=True), 0.1 * heat))
        heat = heat + rise
        ladder = (torch.arange(particles, device=device) + chance(len(rows), 1)) / particles
        chosen = torch.searchsorted((-rise * misfit).softmax(1).cumsum(1), ladder).clamp(max=particles - 1)
        chosen = chosen[:, torch.randperm(particles, generator=generator, device=device)]
        v, w = (points.gather(2, chosen[:, None].expand_as(v)) for points in (v, w))
        misfit, prior = misfit.gather(1, chosen), prior.gather(1, chosen)
        total, moves = torch.zeros_like(moment), 2 + dim
        for _ in range(moves):  # differential evolution: a step is a random multiple of two others' difference
            a, b = (1 + torch.randperm(particles - 1, generator=generator, device=device)[:2]).tolist()
            scale = (0.3 - 2.5 * chance(len(rows), 1, particles)).exp()
            proposal = v + scale * (v.roll(a, 2) - v.roll(b, 2))
            new_w, new_misfit, new_prior = judge(proposal)
            accept = chance(len(rows), particles).log() < new_prior - prior - heat * (new_misfit - misfit)
            v, w = torch.where(accept[:, None], proposal, v), torch.where(accept[:, None], new_w, w)
            misfit, prior = torch.where(accept, new_misfit, misfit), torch.where(accept, new_prior, prior)
            total += w.mean(2)
        going = heat[:, 0] < 1 - 1e-12
        done[rows] = total / moves
        rows, v, heat, gram, moment = (tensor[going] for tensor in (rows, v, heat, gram, moment))
    return done
