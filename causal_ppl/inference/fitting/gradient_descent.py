"""Stochastic gradient descent, for networks, propensity models and the policy."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam

from causal_ppl.models.priors import Params, Prior

WARM_UP = 20  # steps, while Adam learns the gradients' sizes
# Runs last a few hundred steps, so the squared gradients get a short memory.
SETTINGS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.99, "eps": 1e-6, "weight_decay": 0}
SETTINGS |= {"fused": True, "amsgrad": False, "maximize": False}


class Adam:
    """The state for torch's Adam step. Its own class imports the compiler, which takes seconds."""

    def __init__(self, params: Params) -> None:
        self.params = list(params.values())
        self.states = [
            (torch.zeros_like(own), torch.zeros_like(own), own.new_zeros((), dtype=torch.float32))
            for own in self.params
        ]

    def descend(self, loss: Tensor, rate: float) -> None:
        for own in self.params:
            own.grad = None
        loss.backward()
        pairs = zip(self.params, self.states, strict=True)
        used = [(own, own.grad, *state) for own, state in pairs if own.grad is not None]
        params, grads, means, squares, steps = map(list, zip(*used, strict=True))
        with torch.no_grad():
            adam(params, grads, means, squares, [], steps, lr=rate, **SETTINGS)


def schedule(rate: float, steps: int) -> Iterator[float]:
    """The rate of each step: a short rise, then a cosine down to zero."""
    for step in range(steps):
        yield min(1, (step + 1) / WARM_UP) * (1 + math.cos(math.pi * step / steps)) / 2 * rate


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
