"""Stochastic gradient descent, for the propensity networks and the policy."""

import numpy as np
import torch
from torch import Tensor

from causal_ppl.models.priors import Params, Prior


def adam(params: Params, rate: float) -> torch.optim.Adam:
    """Runs last a few hundred steps, so the squared gradients get a short memory."""
    return torch.optim.Adam(params.values(), rate, betas=(0.9, 0.99), eps=1e-6, fused=True)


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
