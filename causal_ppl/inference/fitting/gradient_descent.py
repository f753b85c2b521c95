"""Stochastic gradient descent, for networks, propensity models and the policy."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from causal_ppl.models.priors import Params, Prior

WARM_UP = 20  # steps, while Adam learns the gradients' sizes


def adam(params: Params, rate: float) -> torch.optim.Adam:
    """Runs last a few hundred steps, so the squared gradients get a short memory."""
    return torch.optim.Adam(params.values(), rate, betas=(0.9, 0.99), eps=1e-6, fused=True)


def schedule(optimiser: torch.optim.Optimizer, steps: int) -> Iterator[int]:
    """Each step, with the rate set for it: a short rise, then a cosine down to zero."""
    for step in range(steps):
        share = min(1, (step + 1) / WARM_UP) * (1 + math.cos(math.pi * step / steps)) / 2
        optimiser.param_groups[0]["lr"] = share * optimiser.defaults["lr"]
        yield step


def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def first_values(
    priors: dict[str, Prior], like: Tensor, rng: np.random.Generator
) -> dict[str, Tensor]:
    return {
        key: like.new_tensor(rng.normal(prior.start, prior.jitter, prior.shape)).requires_grad_()
        for key, prior in priors.items()
    }


def clearly_positive(differences: Tensor, errors: float) -> bool:
    """Whether the mean of per-row differences is above zero by this many standard errors."""
    return bool(differences.mean() > errors * differences.std() / len(differences) ** 0.5)
