"""Training the policy's factors by SVI, on the doubly robust or the weighted objective."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from torch import Tensor

from causal_ppl.inference.fitting.gradient_descent import Adam, first_values, schedule
from causal_ppl.inference.policy.action_values import ActionSet
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.experience import Experience
from causal_ppl.models.policy import EXCLUDED, TEMPERATURE, Choice, softened
from causal_ppl.runtime import own_pyro

BATCH, BATCH_CELLS = 512, 100_000
LASSO = 0.15  # on each covariate's weights, in sizes of a gradient that is all noise
SURVEYED_ROWS = 4_000

Reward = Callable[[Tensor, Tensor], Tensor]
# From a batch, its actions' log probabilities and the size of its scores: each row's reward for
# the actions, and its score and that score's size, for the odds of treating to forecast.
Terms = Callable[[Experience, Tensor, float], tuple[Tensor, Tensor, float]]


def soft_value(batch: Experience, log_probs: Tensor, noise: float) -> tuple[Tensor, Tensor, float]:
    """The objective itself, with a bonus for entropy."""
    probs = log_probs.exp()
    value, entropy = batch.values(probs), -(probs * log_probs).sum((1, 2))
    return (value + TEMPERATURE * entropy) / noise, value, noise


def imitation(batch: Experience, log_probs: Tensor, noise: float) -> tuple[Tensor, Tensor, float]:
    """The log likelihood of the actions that the outcome models favour."""
    target = softened(batch.gain, batch.gain.masked_fill(~batch.allowed, EXCLUDED))[1].exp()
    fit = (target * batch.allowed * log_probs).sum((1, 2))
    return fit, (log_probs.exp() * batch.gain).sum((1, 2)), 1.0


def likelihood(batch: Experience, log_probs: Tensor, noise: float) -> tuple[Tensor, Tensor, float]:
    """The log likelihood of the logged candidates that did well, weighted by how well.

    Doses wait for the objective. Noise would make their density broad, and its peak far-flung.
    """
    weight = batch.residual.clamp(min=0) * batch.inverse * batch.at_logged(batch.allowed)
    by_option = log_probs.logsumexp(2, keepdim=True).expand_as(log_probs)
    fit = weight / weight.square().mean().sqrt().clamp(min=1e-30) * batch.at_logged(by_option)
    return fit, batch.values(log_probs.exp()), noise


@dataclass(frozen=True)
class Stage:
    """What to climb, how fast, for how many passes, and over how many actions in all at most."""

    terms: Terms
    rate: float
    epochs: int
    cells: float

    def steps(self, rows: Experience, batch: int) -> int:
        wanted = min(self.epochs * len(rows), self.cells / rows.actions) / batch
        return int(np.clip(wanted, 60, 1_500))


# By whether outcome models help: a stage that is easy to optimise, and then the objective.
STAGES = {
    True: (Stage(imitation, 0.01, 10, 1e7), Stage(soft_value, 0.004, 6, 1e7)),
    False: (Stage(likelihood, 0.01, 20, 1e7), Stage(soft_value, 0.004, 6, 6e7)),
}


@dataclass(frozen=True)
class Trainer:
    action_set: ActionSet
    doubly_robust: bool

    def train(
        self, decision: DecisionRule, rows: Experience, rng: np.random.Generator
    ) -> DecisionRule:
        """From random weights, or on from the rule's own, which imitation would only set back."""
        stages = STAGES[self.doubly_robust][self.doubly_robust and bool(decision.params) :]
        params = decision.params or first_values(decision.policy.priors(), rows.weight, rng)
        decision = replace(decision, params=params)
        for stage in stages:
            decision = self._climb(decision, rows, stage, rng)
        return decision

    def _climb(
        self, decision: DecisionRule, rows: Experience, stage: Stage, rng: np.random.Generator
    ) -> DecisionRule:
        params = {key: v.detach().clone().requires_grad_() for key, v in decision.params.items()}
        size, noise = min(BATCH, BATCH_CELLS // rows.actions, len(rows)), self.noise(decision, rows)
        optimiser, elbo = Adam(params), Trace_ELBO(max_plate_nesting=0)

        def guide(choice: Choice, reward: Reward) -> None:
            for key, value in params.items():
                pyro.sample(f"policy_{key}", dist.Delta(value, 0.0, value.dim(), False))

        for rate in schedule(stage.rate, stage.steps(rows, size)):
            batch = rows[torch.from_numpy(rng.integers(len(rows), size=size))]
            choice = batch.choice(decision, self.action_set)
            reward = reward_of(decision, batch, len(rows), noise, stage.terms)
            with own_pyro(), torch.enable_grad():
                loss = elbo.differentiable_loss(decision.policy, guide, choice, reward)
                optimiser.descend(loss / len(rows), rate)
        return replace(decision, params={key: value.detach() for key, value in params.items()})

    def _softened(self, decision: DecisionRule, rows: Experience) -> tuple[Tensor, Tensor]:
        choice = rows.choice(decision, self.action_set)
        return decision.policy.probabilities(decision.params, choice)

    def noise(self, decision: DecisionRule, rows: Experience) -> float:
        """The size of the rows' scores, which sets the objective's strength against the priors."""
        few = rows[:SURVEYED_ROWS]
        values = few.weight * few.values(self._softened(decision, few)[1].exp())
        return max(float(values.square().mean().sqrt()), 1e-3)

    def value(self, decision: DecisionRule, unseen: Experience) -> float:
        """The factors' own total score, with unshrunk weights."""
        total = 0.0
        for part in unseen.parts():
            whom, log_probs = self._softened(decision, part)
            treat = (whom > 0) | decision.value_model.treats_everyone
            total += float(part.weight @ (treat * part.values(log_probs.exp())))
        return total


def reward_of(
    decision: DecisionRule, batch: Experience, rows: int, noise: float, terms: Terms = soft_value
) -> Reward:
    """The policy's Pyro factor, for a batch that stands for this many rows.

    The odds of treating are fitted to the score by least squares. That peaks where the value with
    a bonus for entropy does, but does not saturate. Its noise would blur a choice among many
    actions, so it counts for less beside one.
    """
    emphasis = 0.0 if decision.value_model.treats_everyone else batch.actions**-0.5

    def reward(whom: Tensor, log_probs: Tensor) -> Tensor:
        actions, score, size = terms(batch, log_probs, noise)
        forecast = whom * (score.detach() - TEMPERATURE * whom / 2) / size
        return rows * (batch.weight * (actions + emphasis * forecast)).mean()

    return reward
