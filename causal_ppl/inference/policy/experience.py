"""Logged rows as the policy learns from them: each action's gain, and the logged correction."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from causal_ppl.frames.log import Log, PerRow
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.scores import doubly_robust
from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.trained_policy import acting_view
from causal_ppl.models.policy import Choice
from causal_ppl.runtime import chunks

MOST_CELLS, MOST_ROWS = 50_000_000, 500_000  # held in memory at once


@dataclass(frozen=True)
class Experience(PerRow):
    """Gains and residuals are in typical gains, at the objective's usual gradient."""

    x: Tensor
    option: Tensor  # (rows, options)
    gain: Tensor  # (rows, options, doses)
    allowed: Tensor
    logged: Tensor  # the logged action's place in a row's flattened table
    inverse: Tensor  # one over its probability, or zero if it is not in the table
    control: Tensor  # one over the probability on baseline rows, or zero
    residual: Tensor
    weight: Tensor

    def __len__(self) -> int:
        return len(self.x)

    @property
    def actions(self) -> int:
        return self.gain[0].numel()

    def parts(self) -> Iterator[Experience]:
        return (self[rows] for rows in chunks(len(self), 256 + 8 * self.actions))

    def choice(self, decision: DecisionRule, action_set: ActionSet) -> Choice:
        is_shared = self.option.shape[1] == len(action_set.options) - 1
        subjects = self.x, self.option[:1] if is_shared else self.option
        return decision.choice(
            subjects, action_set, decision.usual_gradient, self.gain, self.allowed
        )

    def at_logged(self, table: Tensor) -> Tensor:
        return table.flatten(1).gather(1, self.logged[:, None])[:, 0]

    def values(self, probs: Tensor) -> Tensor:
        """Each row's score of being treated with these chances of each action."""
        weight = self.at_logged(probs) * self.inverse - self.control
        return doubly_robust((probs * self.gain).sum((1, 2)), (weight, self.residual))


@dataclass(frozen=True)
class Recorder:
    """Turns rows into `Experience`, with outcome models or with a baseline alone."""

    decision: DecisionRule
    action_set: ActionSet
    columns: tuple[int, ...] | None
    doubly_robust: bool

    @property
    def most_rows(self) -> int:
        return min(MOST_CELLS // self.decision.value_model.actions(self.action_set), MOST_ROWS)

    def __call__(self, log: Log, models: Models) -> Experience:
        """The models must not have seen the rows."""
        value_model = replace(self.decision.value_model, finalists=None)
        gradient = self.decision.usual_gradient
        if self.columns is None:
            value_model = replace(value_model, models=models)
        nuisance, logging = Nuisance.of(log, models), models.logging
        inverse, place = 1 / nuisance.probability(log.option)[1], torch.zeros_like(log.option)
        control = inverse * ~log.treated
        if logging.doses is not None:
            place = logging.doses.bin_of(log.dose)
            inverse = inverse / logging.dose_probability(log, log.dose)[1].where(log.treated, 1.0)
            if value_model.control_dose is not None:
                baseline = logging.doses.bin_of(log.dose.new_tensor([value_model.control_dose]))
                control = inverse * (place == baseline)
        mean_effect, residual = None, nuisance.residual
        if not self.doubly_robust:
            mean_effect, residual = self._weighted(log, models, inverse, control)
        subjects = acting_view(log, self.columns)
        parts = value_model.value_chunks(subjects, self.action_set, gradient[None])
        tables = zip(*(self._tables(values, mean_effect) for values in parts), strict=True)
        option, gain, allowed = map(torch.cat, tables)
        hit = option == log.option[:, None]
        logged = hit.int().argmax(1) * gain.shape[2] + place
        per_unit = self.decision.per_unit(gradient)[: residual.shape[1]].to(residual)
        weight = log.weight * allowed.flatten(1).any(1)
        numbers = inverse * hit.any(1), control, residual @ per_unit, weight
        return Experience(subjects.x, option, gain, allowed, logged, *(n.float() for n in numbers))

    def _weighted(
        self, log: Log, models: Models, inverse: Tensor, control: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean effect of all actions, and residuals from a baseline that ignores the action."""
        whole = replace(self.decision.value_model, models=models)
        featured = models.logging.with_features(log)
        parts = torch.arange(len(log), device=log.x.device).split(4_096)
        level = torch.cat([whole.logged_level(featured[rows]) for rows in parts])
        residual = models.completed(featured) - level
        acted = log.weight * inverse * (control == 0) * (not whole.treats_everyone)
        mean = acted @ residual / acted.sum().clamp(min=1e-300)
        return mean, residual - mean * (control == 0)[:, None]

    def _tables(self, values: ActionValues, mean_effect: Tensor | None) -> tuple[Tensor, ...]:
        if mean_effect is not None:
            values.effects[: len(mean_effect)] = mean_effect[:, None, None, None]
        gain = self.decision.gains(values, self.decision.usual_gradient)
        return values.option.expand(len(gain), -1), gain, values.allowed
