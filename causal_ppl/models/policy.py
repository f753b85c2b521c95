"""A policy as a chain of factors: whom to treat, with which candidate, and how much."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import pyro
import torch
from torch import Tensor
from torch.nn.functional import normalize, silu

from causal_ppl.models.doses import DOSE_LIKELIHOODS
from causal_ppl.models.primitive import register
from causal_ppl.models.priors import GroupLasso, Params, Prior, PriorModule
from causal_ppl.models.towers import dense, layer

EMBEDDING = 16
GAIN_WEIGHT = 20.0  # logits per typical gain, on the scale of a user's own factors
# The weight of the policy's entropy in training, in typical gains. At the optimum each action's
# log weight is its gain over this, so the factors rank subjects as well as actions.
TEMPERATURE = 0.3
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
            "log_exponent": Prior(scale=2.0, start=1.5),
        }

    def embed(self, params: Params, candidate: Tensor) -> Tensor:
        return torch.tanh(candidate @ params["candidate"][1:] + params["candidate"][0])

    def log_weight(self, params: Params, embedding: Tensor, choice: Choice) -> Tensor:
        candidates = normalize(self.embed(params, choice.candidate), dim=-1)
        cosine = torch.einsum("...r,...r->...", normalize(embedding, dim=-1)[:, None], candidates)
        return (params["log_exponent"].exp() * (1.001 + cosine).log())[..., None]


class DoseLikelihood(PolicyFactor):
    """π(p | x, j): a Beta or sigmoid-derivative density whose peak depends on the pair.

    Args:
        features: How many columns describe a candidate.
        kind: `"beta"` or `"sigmoid"`.
        on_grid: Give each dose's probability among those on offer, in place of its density.
    """

    def __init__(self, *, features: int, kind: str = "beta", on_grid: bool = False) -> None:
        super().__init__(features=features, kind=kind, on_grid=on_grid)

    def priors(self) -> dict[str, Prior]:
        width = self.settings["features"]
        return {"peak": Prior((width + 1, EMBEDDING + 1)), "sharpness": Prior(scale=2.0, start=1.5)}

    def log_weight(self, params: Params, embedding: Tensor, choice: Choice) -> Tensor:
        rule = choice.candidate @ params["peak"][1:] / 4 + params["peak"][0]
        peak = torch.einsum("...r,...r->...", embedding[:, None], rule[..., 1:]) / 2 + rule[..., 0]
        density = DOSE_LIKELIHOODS[self.settings["kind"]].peaked(
            peak[..., None], params["sharpness"]
        )
        heights = density.log_prob(choice.dose)
        return heights.log_softmax(-1) if self.settings["on_grid"] else heights


class Policy(PriorModule):
    """The chain of factors on one shared subject embedding.

    Called with a `Choice` and a `reward(whom, log_probs)`, it is the Pyro model that training
    optimises: priors on all weights, and the reward as a factor.

    Args:
        inputs: How many of the leading columns of `Choice.subject` the embedding reads.
        factors: The chain.
        hidden: The widths of the layers under the embedding.
        sparsity: The rate of a group lasso on the inputs, or zero for Normal priors.
    """

    def __init__(
        self,
        inputs: int,
        factors: Sequence[PolicyFactor],
        hidden: Sequence[int] = (),
        sparsity: float = 0.0,
    ) -> None:
        super().__init__()
        self.inputs, self.factors = inputs, tuple(factors)
        self.hidden, self.sparsity = tuple(hidden), sparsity

    @property
    def _layers(self) -> list[str]:
        return [*(f"hidden_{depth}" for depth in range(len(self.hidden))), "subject"]

    @property
    def has_users(self) -> bool:
        """Whether any factor is a user's own."""
        return any(factor.key.startswith("user.") for factor in self.factors)

    def priors(self) -> dict[str, Prior]:
        layers = [*map(layer, (self.inputs, *self.hidden), (*self.hidden, EMBEDDING), strict=True)]
        layers[0] = GroupLasso.on(layers[0], self.sparsity)
        priors = dict(zip(self._layers, layers, strict=True))
        for position, factor in enumerate(self.factors):
            priors |= {f"{position}_{key}": prior for key, prior in factor.priors().items()}
        return priors

    def params_of(self, params: Params, factor: PolicyFactor) -> Params:
        return {key: params[f"{self.factors.index(factor)}_{key}"] for key in factor.priors()}

    def embed(self, params: Params, subject: Tensor) -> Tensor:
        signal = subject[:, : self.inputs]
        for name in self._layers[:-1]:
            signal = silu(dense(signal, params[name]))
        return torch.tanh(dense(signal, params["subject"]))

    def log_weights(
        self, params: Params, embedding: Tensor, choice: Choice, users: bool
    ) -> tuple[Tensor, Tensor]:
        """The sums of the built-in factors, or of the user's: those on whom, and on the action."""
        sums = [embedding.new_zeros(()), embedding.new_zeros(())]
        for factor in self.factors:
            if factor.key.startswith("user.") == users:
                weight = factor.log_weight(self.params_of(params, factor), embedding, choice)
                sums[not factor.decides_whom] = sums[not factor.decides_whom] + weight
        return sums[0], sums[1]

    def utilities(self, params: Params, embedding: Tensor, choice: Choice) -> Tensor:
        """What the built-in factors take each action to gain, in typical gains."""
        whom, action = self.log_weights(params, embedding, choice, users=False)
        return (TEMPERATURE * (whom + action)).expand_as(choice.gain)

    def with_users(
        self, params: Params, embedding: Tensor, choice: Choice, utilities: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each action's utility for deciding whom to treat, and for choosing among actions."""
        whom = action = utilities
        if self.has_users:
            parts = self.log_weights(params, embedding, choice, users=True)
            whom, action = (utilities + part / GAIN_WEIGHT for part in parts)
        return whom, action.masked_fill(~choice.allowed, EXCLUDED)

    def probabilities(self, params: Params, choice: Choice) -> tuple[Tensor, Tensor]:
        """The log odds of treating each subject, and the log probability of each action."""
        embedding = self.embed(params, choice.subject)
        utilities = self.utilities(params, embedding, choice)
        return softened(*self.with_users(params, embedding, choice, utilities))

    def forward(self, choice: Choice, reward: Callable[[Tensor, Tensor], Tensor]) -> None:
        def objective(params: Params) -> Tensor:
            return reward(*self.probabilities(params, choice))

        pyro.factor("objective", self.sampled(objective, choice.subject, "policy"))


def softened(whom: Tensor, action: Tensor) -> tuple[Tensor, Tensor]:
    """From utilities: the log odds of treating, and each action's log probability."""
    log_probs = (action / TEMPERATURE).flatten(1).log_softmax(1).view_as(action)
    return (log_probs.exp() * whom).sum((1, 2)) / TEMPERATURE, log_probs
