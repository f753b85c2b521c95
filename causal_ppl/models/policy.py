"""A policy as a chain of factors: whom to treat, with which candidate, and how much."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import pyro
import torch
from torch import Tensor
from torch.nn.functional import normalize

from causal_ppl.models.doses import DOSE_LIKELIHOODS
from causal_ppl.models.primitive import register
from causal_ppl.models.priors import Params, Prior, PriorModule

EMBEDDING = 16
# Logits per typical gain with which the outcome model's opinion enters the chain.
GAIN_WEIGHT = 20.0
EXCLUDED = -1e9


class Choice(NamedTuple):
    """The actions open to each subject: a table of candidates by doses."""

    subject: Tensor  # (rows, columns): policy covariates, then the prices in force
    candidate: Tensor  # (rows or 1, candidates, columns)
    dose: Tensor  # (doses,), inside (0, 1)
    gain: Tensor  # (rows, candidates, doses): the outcome model's, net of prices, unit-free
    allowed: Tensor  # like `gain`


class PolicyFactor(PriorModule):
    """One link of the chain. Subclass it, with JSON-like keyword settings, to add your own.

    `log_weight` returns log weights that broadcast to (rows, candidates, doses). A factor with
    `decides_whom` adds to the log odds of treating at all, with the action that it is given.
    """

    registry: ClassVar[dict[str, type[PolicyFactor]]] = {}
    key: ClassVar[str]
    decides_whom: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        register(cls, PolicyFactor.registry)

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings = settings

    def log_weight(self, params: Params, embedding: Tensor, choice: Choice) -> Tensor:
        raise NotImplementedError

    def forward(self, embedding: Tensor, choice: Choice) -> Tensor:
        name = type(self).__name__.lower()
        return self.sampled(
            lambda drawn: self.log_weight(drawn, embedding, choice), embedding, name
        )


class SubjectPrior(PolicyFactor):
    """g(x): the log odds of treating a subject, from the subject's embedding."""

    decides_whom = True

    def priors(self) -> dict[str, Prior]:
        return {"weight": Prior((EMBEDDING,), 3.0), "bias": Prior(scale=3.0)}

    def log_weight(self, params: Params, embedding: Tensor, choice: Choice) -> Tensor:
        return (embedding @ params["weight"] + params["bias"])[:, None, None]


class MatchingPrior(PolicyFactor):
    """h(j | x) ∝ (1 + cos(eᵢ, eⱼ))^κ, with a learned exponent κ.

    Args:
        features: How many columns describe a candidate.
        pairs: The candidate is given with the row, so the match bears on whom to treat.
    """

    def __init__(self, *, features: int, pairs: bool = False) -> None:
        super().__init__(features=features, pairs=pairs)
        self.decides_whom = pairs  # type: ignore[misc]

    def priors(self) -> dict[str, Prior]:
        width = self.settings["features"]
        return {
            "candidate": Prior((width + 1, EMBEDDING), jitter=(width + 1) ** -0.5),
            "log_exponent": Prior(scale=2.0),
        }

    def embed(self, params: Params, candidate: Tensor) -> Tensor:
        return torch.tanh(candidate @ params["candidate"][1:] + params["candidate"][0])

    def log_weight(self, params: Params, embedding: Tensor, choice: Choice) -> Tensor:
        candidates = normalize(self.embed(params, choice.candidate), dim=-1)
        cosine = torch.einsum("...r,...r->...", normalize(embedding, dim=-1)[:, None], candidates)
        return (params["log_exponent"].exp() * (1.001 + cosine).log())[..., None]


class DoseLikelihood(PolicyFactor):
    """π(p | x, j): a Beta or sigmoid-derivative density whose peak depends on the pair."""

    def __init__(self, *, features: int, kind: str = "beta") -> None:
        super().__init__(features=features, kind=kind)

    def priors(self) -> dict[str, Prior]:
        width = self.settings["features"]
        return {"peak": Prior((width + 1, EMBEDDING + 1)), "sharpness": Prior(scale=2.0)}

    def log_weight(self, params: Params, embedding: Tensor, choice: Choice) -> Tensor:
        rule = choice.candidate @ params["peak"][1:] / 4 + params["peak"][0]
        peak = torch.einsum("...r,...r->...", embedding[:, None], rule[..., 1:]) / 2 + rule[..., 0]
        density = DOSE_LIKELIHOODS[self.settings["kind"]].peaked(
            peak[..., None], params["sharpness"]
        )
        return density.log_prob(choice.dose).log_softmax(-1)


class Policy(PriorModule):
    """The chain of factors on one shared subject embedding, and the outcome model's gains.

    Called with a `Choice` and a `reward(treat, action)`, it is the Pyro model that training
    optimises: Normal priors on all weights, and the reward as a factor.
    """

    def __init__(
        self, inputs: int, factors: Sequence[PolicyFactor], gain_weight: float = GAIN_WEIGHT
    ) -> None:
        super().__init__()
        self.inputs, self.factors, self.gain_weight = inputs, tuple(factors), gain_weight

    def priors(self) -> dict[str, Prior]:
        priors = {"subject": Prior((self.inputs + 1, EMBEDDING), jitter=(self.inputs + 1) ** -0.5)}
        for position, factor in enumerate(self.factors):
            priors |= {f"{position}_{key}": prior for key, prior in factor.priors().items()}
        return priors

    def params_of(self, params: Params, factor: PolicyFactor) -> Params:
        return {key: params[f"{self.factors.index(factor)}_{key}"] for key in factor.priors()}

    def embed(self, params: Params, subject: Tensor) -> Tensor:
        return torch.tanh(subject @ params["subject"][1:] + params["subject"][0])

    def logits(self, params: Params, choice: Choice, learned: bool = True) -> tuple[Tensor, Tensor]:
        """For each action, the log odds of treating with it and its log weight among actions.

        Without `learned`, the built-in factors are left out; a user's own always count.
        """
        whom = action = self.gain_weight * choice.gain
        factors = [factor for factor in self.factors if learned or factor.key.startswith("user.")]
        embedding = self.embed(params, choice.subject) if factors else choice.subject
        for factor in factors:
            weight = factor.log_weight(self.params_of(params, factor), embedding, choice)
            whom, action = (
                (whom + weight, action) if factor.decides_whom else (whom, action + weight)
            )
        return whom, action.masked_fill(~choice.allowed, EXCLUDED)

    def probabilities(self, params: Params, choice: Choice) -> tuple[Tensor, Tensor]:
        """The log odds of treating each subject, and the log probability of each action."""
        whom, action = self.logits(params, choice)
        log_probs = action.flatten(1).log_softmax(1).view_as(action)
        return (log_probs.exp() * whom).sum((1, 2)), log_probs

    def forward(self, choice: Choice, reward: Callable[[Tensor, Tensor], Tensor]) -> None:
        def objective(params: Params) -> Tensor:
            return reward(*self.probabilities(params, choice))

        pyro.factor("objective", self.sampled(objective, choice.subject, "policy"))
