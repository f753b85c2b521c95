"""Stochastic gradient descent, for the propensity networks and the policy."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from causal_ppl.models.primitive import Prior


class Adam:
    """Adam on a list of tensors. The first use of torch.optim imports its compiler: over 1 s."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self.moments = [[torch.zeros_like(tensor) for tensor in self.tensors] for _ in range(2)]
        self.steps = 0

    def step(self, loss: Tensor, rate: float) -> None:
        slopes = torch.autograd.grad(loss, self.tensors, materialize_grads=True)
        self.steps += 1
        rate *= (1 - 0.99**self.steps) ** 0.5 / (1 - 0.9**self.steps)
        with torch.no_grad():
            for tensor, slope, first, second in zip(
                self.tensors, slopes, *self.moments, strict=True
            ):
                first.lerp_(slope, 0.1)
                second.lerp_(slope * slope, 0.01)
                tensor.addcdiv_(first, second.sqrt().add_(1e-6), value=-rate)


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
