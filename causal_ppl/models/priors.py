"""Declared priors, and sampling them as Pyro sites."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor

Params = Mapping[str, Tensor]


@dataclass(frozen=True)
class Prior:
    """Independent zero-mean Normal weights, for inputs and an outcome in standard units.

    Attributes:
        shape: The weights' shape.
        scale: Their standard deviation, or its first guess if `tuned`.
        tuned: Choose the scale by the marginal likelihood.
        sparse: Give each slice along the first axis a scale of its own as well.
        start: Where training starts.
        jitter: The spread of a random start, for weights that must not start equal.
    """

    shape: tuple[int, ...] = ()
    scale: float = 1.0
    tuned: bool = False
    sparse: bool = False
    start: float = 0.0
    jitter: float = 0.0


def under_priors[T](function: Callable[[Params], T], scales: Params, prefix: str = "") -> T:
    """Sample zero-mean Normal weights with these scales as Pyro sites, and apply `function`.

    Where Pyro draws many particles at once, the results have their dimensions in front.
    """
    drawn = {
        key: pyro.sample(prefix + key, dist.Normal(0 * scale, scale).to_event(scale.dim()))
        for key, scale in scales.items()
    }
    batches = [drawn[key].shape[: drawn[key].dim() - scale.dim()] for key, scale in scales.items()]
    particles = torch.broadcast_shapes(*batches)
    drawn = {key: value.expand(particles + scales[key].shape) for key, value in drawn.items()}
    if particles and particles[-1] == 1:  # the place that Pyro keeps for the plate of rows
        particles = particles[:-1]
        drawn = {key: value.squeeze(len(particles)) for key, value in drawn.items()}
    for _ in particles:
        function = torch.vmap(function)
    return function(drawn)


class PriorModule(PyroModule):
    """A Pyro module that declares Normal priors and keeps its arithmetic free of handlers."""

    def priors(self) -> dict[str, Prior]:
        return {}

    def sampled[T](self, function: Callable[[Params], T], like: Tensor, prefix: str) -> T:
        """`function` of weights drawn from the priors."""
        scales = {key: like.new_full(p.shape, p.scale) for key, p in self.priors().items()}
        return under_priors(function, scales, f"{prefix}_")
