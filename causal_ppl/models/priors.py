"""Declared priors, and sampling them as Pyro sites."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor
from torch.distributions import constraints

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


@dataclass(frozen=True)
class GroupLasso(Prior):
    """A Laplace prior of this `scale` on the length of each row of weights. It mutes inputs."""

    @classmethod
    def on(cls, prior: Prior, rate: float) -> Prior:
        return cls(prior.shape, 1 / rate, jitter=prior.jitter) if rate else prior


class GroupLaplace(dist.TorchDistribution):
    """Vectors with density proportional to `exp(-length / scale)`. `scale` has their shape."""

    arg_constraints: ClassVar = {}  # type: ignore[misc]
    support = constraints.real_vector

    def __init__(self, scale: Tensor) -> None:
        self.scale = scale
        super().__init__(scale.shape[:-1], scale.shape[-1:], validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        size, scale = self.event_shape[0], self.scale[..., 0]
        sphere = math.log(2) + size / 2 * math.log(math.pi) - math.lgamma(size / 2)
        return -value.norm(dim=-1) / scale - (size * scale.log() + (sphere + math.lgamma(size)))

    def sample(self, sample_shape: torch.Size = torch.Size()) -> Tensor:  # type: ignore[override]  # noqa: B008
        direction = self.scale.new_empty(self._extended_shape(sample_shape)).normal_()
        length = dist.Gamma(self.event_shape[0], 1 / self.scale[..., :1]).sample(sample_shape)
        return length * direction / direction.norm(dim=-1, keepdim=True)


def weights(scale: Tensor, grouped: bool = False) -> dist.TorchDistribution:
    """The distribution of a whole block of zero-mean weights."""
    own = GroupLaplace(scale) if grouped else dist.Normal(0 * scale, scale, validate_args=False)
    return own.to_event(len(own.batch_shape))


def under_priors[T](
    function: Callable[[Params], T], priors: Mapping[str, dist.TorchDistribution], prefix: str = ""
) -> T:
    """Sample weights from these priors as Pyro sites, and apply `function`.

    Where Pyro draws many particles at once, the results have their dimensions in front.
    """
    drawn = {key: pyro.sample(prefix + key, prior) for key, prior in priors.items()}
    batches = [drawn[key].shape[: drawn[key].dim() - p.event_dim] for key, p in priors.items()]
    particles = torch.broadcast_shapes(*batches)
    drawn = {key: value.expand(particles + priors[key].event_shape) for key, value in drawn.items()}
    if particles and particles[-1] == 1:  # the place that Pyro keeps for the plate of rows
        particles = particles[:-1]
        drawn = {key: value.squeeze(len(particles)) for key, value in drawn.items()}
    for _ in particles:
        function = torch.vmap(function)
    return function(drawn)


class PriorModule(PyroModule):
    """A Pyro module that declares priors and keeps its arithmetic free of handlers."""

    def priors(self) -> dict[str, Prior]:
        return {}

    def distributions(self, like: Tensor) -> dict[str, dist.TorchDistribution]:
        return {
            key: weights(like.new_full(prior.shape, prior.scale), isinstance(prior, GroupLasso))
            for key, prior in self.priors().items()
        }

    def sampled[T](self, function: Callable[[Params], T], like: Tensor, prefix: str) -> T:
        """`function` of weights drawn from the priors."""
        return under_priors(function, self.distributions(like), f"{prefix}_")
