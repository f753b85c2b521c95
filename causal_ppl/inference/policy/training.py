"""Training the policy's factors by SVI on the doubly robust, or inverse-propensity, objective."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import Trace_ELBO
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import doubly_robust
from causal_ppl.inference.fitting.gradient_descent import (
    adam,
    clearly_positive,
    descend,
    first_values,
)
from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.models.policy import Choice
from causal_ppl.runtime import own_pyro

BATCH_CELLS = 40_000
IMITATION_STEPS, STEPS, CHECK_EVERY, PATIENCE = 60, 300, 20, 2
RATE = 0.05
SOFTNESS = 0.3  # of the targets that the factors first imitate, in typical gains
VALIDATION_SHARE = 0.25

Reward = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Experience:
    """Training rows: their action values, and the logged corrections to those."""

    action_values: ActionValues
    logged: Tensor  # (rows, options, doses): 1 / probability at the logged action, else 0
    chance: Tensor  # (rows, options, doses): the logging policy's probabilities
    control: Tensor  # 1 / probability on baseline rows, else 0
    residual: Tensor  # (rows, effects)
    weight: Tensor

    @classmethod
    def of(
        cls,
        decision: DecisionRule,
        action_values: ActionValues,
        action_set: ActionSet,
        nuisance: Nuisance,
    ) -> Experience:
        log, value_model = nuisance.log, decision.value_model
        full, acting = nuisance.models[0].logging, value_model.models.logging
        inverse = 1 / nuisance.probability(log.option)[1]
        option = action_values.option.expand(len(log), -1)
        hit = (option == log.option[:, None])[..., None]
        chance = (
            acting.treated(action_values.subjects)[:, None]
            * acting.options(action_values.subjects).gather(1, option - 1)
        )[..., None]
        control = inverse * ~log.treated
        if full.doses is not None:
            place = full.doses.bin_of(log.dose)
            inverse = inverse / full.dose_probability(log, log.dose)[1].where(log.treated, 1.0)
            hit = hit & (place[:, None] == torch.arange(len(action_set.doses)).to(place))[:, None]
            chance = chance * acting.bins(
                acting.columns(action_values.subjects)[:, None], log.options[action_values.option]
            )
            if value_model.control_dose is not None:
                control = inverse * (
                    place == full.doses.bin_of(log.dose.new_tensor([value_model.control_dose]))
                )
        residual = nuisance.residual
        if not decision.reads_gains:
            action_values, residual = _without_outcome_model(
                action_values, log.y, log.treated, inverse, control
            )
        padded = torch.nn.functional.pad(residual, (0, decision.goal.size - residual.shape[1]))
        parts = (
            hit * inverse[:, None, None],
            chance,
            control,
            padded,
            log.weight / log.weight.mean(),
        )
        return cls(action_values, *(part.float() for part in parts))

    def __getitem__(self, rows: Tensor) -> Experience:
        parts = (self.logged, self.chance, self.control, self.residual, self.weight)
        return Experience(self.action_values[rows], *(part[rows] for part in parts))

    def values(
        self, decision: DecisionRule, gradient: Tensor, treat: Tensor, action: Tensor, shrink: bool
    ) -> Tensor:
        """Each row's score of a stochastic plan, in typical gains."""
        ratio, mass = (action * self.logged).sum((1, 2)), torch.ones_like(treat)
        if shrink:
            # Shrinking the control's residual alike lets errors in the baseline cancel.
            ratio = _shrunk(ratio)
            mass = (self.chance * _shrunk(action / self.chance.clamp(min=1e-6))).sum((1, 2))
        residual = (self.residual * (decision.relative(gradient) / decision.units).to(action)).sum(
            1
        )
        expected = (action * decision.gains(self.action_values, gradient)).sum((1, 2))
        possible = self.action_values.allowed.flatten(1).any(1)
        score = doubly_robust(expected, (ratio - mass * self.control, residual))
        return self.weight * possible * treat * score


def _shrunk(weight: Tensor) -> Tensor:
    return 16 * weight / (weight**2 + 16)


def _without_outcome_model(
    action_values: ActionValues, y: Tensor, treated: Tensor, inverse: Tensor, control: Tensor
) -> tuple[ActionValues, Tensor]:
    """Each arm's weighted mean in place of the outcome model: self-normalised weighting."""
    acted = (inverse * treated) @ y / (inverse * treated).sum()
    baseline = control @ y / control.sum() if not treated.all() else acted
    effects = action_values.effects.clone()
    effects[: y.shape[1]] = (acted - baseline).to(effects)[:, None, None, None]
    return replace(action_values, effects=effects), y - acted.where(treated[:, None], baseline)


def _gradients(decision: DecisionRule, rows: int, rng: np.random.Generator) -> Tensor:
    """A net gradient per row: half unpriced, the rest with a price on one quantity."""
    gradient = decision.relative(decision.usual_gradient)
    spendable = np.flatnonzero(gradient.numpy() <= 0)
    prices = np.zeros((rows, len(gradient)))
    drawn = rng.exponential(0.5, rows) * (rng.random(rows) < 0.5)
    if len(spendable):
        prices[np.arange(rows), rng.choice(spendable, rows)] = drawn
    return (gradient - torch.from_numpy(prices)) / decision.units


def objective_of(
    decision: DecisionRule, batch: Experience, gradient: Tensor, rows: float
) -> Reward:
    """The policy's Pyro factor: effective rows times a unit-free objective."""

    def reward(whom: Tensor, log_probs: Tensor) -> Tensor:
        treat = torch.ones_like(whom) if decision.value_model.treats_everyone else whom.sigmoid()
        return rows * batch.values(decision, gradient, treat, log_probs.exp(), shrink=True).mean()

    return reward


def _imitation_of(gain: Tensor, allowed: Tensor, rows: float) -> Reward:
    target = (gain / SOFTNESS).masked_fill(~allowed, -1e9).flatten(1).softmax(1).view_as(
        gain
    ) * allowed
    treat = ((target * gain).sum((1, 2)) / SOFTNESS).sigmoid()

    def reward(whom: Tensor, log_probs: Tensor) -> Tensor:
        whom_fit = -torch.nn.functional.binary_cross_entropy_with_logits(whom, treat)
        return rows * (whom_fit + (target * log_probs).sum((1, 2)).mean())

    return reward


def train_policy(
    decision: DecisionRule,
    experience: Experience,
    action_set: ActionSet,
    restarts: int,
    rng: np.random.Generator,
    bar: tqdm | None,
) -> DecisionRule:
    """Choose among restarts, and the gains alone, on the first rows; the order must be random."""
    count = len(experience.weight)
    held = max(1, int(VALIDATION_SHARE * count))
    check, check_gradient = experience[torch.arange(held)], _gradients(decision, held, rng)
    size = int(np.clip(BATCH_CELLS // experience.logged[0].numel(), 96, 256))
    elbo = Trace_ELBO(max_plate_nesting=0)

    def held_out(candidate: DecisionRule) -> Tensor:
        with torch.no_grad():
            whom, action = candidate.logits(check.action_values, action_set, check_gradient)
            chosen = (
                torch.zeros_like(action)
                .flatten(1)
                .scatter_(1, action.flatten(1).argmax(1, True), 1.0)
                .view_as(action)
            )
            treat = ((chosen * whom).sum((1, 2)) > 0) | candidate.value_model.treats_everyone
            return check.values(
                candidate, check_gradient, treat.float(), chosen, shrink=not candidate.reads_gains
            )

    def run() -> tuple[Tensor, DecisionRule]:
        params = first_values(decision.policy.priors(), experience.weight, rng)
        optimiser, results = adam(params, RATE), []

        def guide(choice: Choice, reward: Reward) -> None:
            for key, value in params.items():
                pyro.sample(f"policy_{key}", dist.Delta(value, event_dim=value.dim()))

        for step in range(1 - IMITATION_STEPS * decision.reads_gains, STEPS + 1):
            batch, gradient = (
                experience[torch.from_numpy(rng.integers(held, count, size))],
                _gradients(decision, size, rng),
            )
            choice = decision.choice(batch.action_values, action_set, gradient)
            reward = objective_of(decision, batch, gradient, count - held)
            if step <= 0:
                reward = _imitation_of(choice.gain, choice.allowed, count - held)
                choice = choice._replace(gain=torch.zeros_like(choice.gain))
            with own_pyro(), torch.enable_grad():
                loss = elbo.differentiable_loss(decision.policy, guide, choice, reward)
                descend(optimiser, loss / count)
            if step >= 0 and step % CHECK_EVERY == 0:
                trained = replace(
                    decision, params={key: value.detach().clone() for key, value in params.items()}
                )
                results.append((held_out(trained), trained))
                best = int(np.argmax([float(values.mean()) for values, _ in results]))
                if len(results) - 1 - best >= PATIENCE + 2 * (not decision.reads_gains):
                    break
        if bar is not None:
            bar.update()
        return results[best]

    values, trained = run()
    plain = held_out(replace(trained, learned=False)) if decision.reads_gains else None
    # Restarts are for choosing among corrections, so they wait for a sign that any is needed.
    if plain is None or clearly_positive(values - plain, 1.0):
        runs = [(values, trained), *(run() for _ in range(restarts - 1))]
        values, trained = max(runs, key=lambda result: float(result[0].mean()))
    return replace(trained, learned=plain is None or clearly_positive(values - plain, 2.5))
