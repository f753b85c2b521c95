"""A trained policy applied to action values at given prices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from causal_ppl.inference.policy.action_values import ActionSet, ActionValueModel, ActionValues
from causal_ppl.inference.policy.plans import Plan
from causal_ppl.models.objective import Goal
from causal_ppl.models.policy import Choice, Policy


@dataclass(frozen=True)
class DecisionRule:
    """Everything that a recommendation needs.

    The quantities are the effects on each outcome, the known costs and the share treated. A
    `gradient` is the objective's in each of them, net of any shadow price.
    """

    value_model: ActionValueModel
    goal: Goal
    policy: Policy
    params: dict[str, Tensor]
    usual_gradient: Tensor  # the objective's gradient at the unlimited plan for the training rows
    units: Tensor  # the typical size of each quantity
    calibration: Tensor  # held-out spend over predicted spend, for each quantity
    pair_columns: tuple[int, ...] = ()
    reads_gains: bool = True  # false for the inverse-propensity estimator
    learned: bool = True  # whether held-out rows backed the learned factors

    def relative(self, gradient: Tensor) -> Tensor:
        """The gradient per typical size, scaled so that a typical gain is about one."""
        scaled = gradient * self.units.to(gradient)
        return scaled / scaled.norm(dim=-1, keepdim=True).clamp(min=1e-300)

    def gains(self, action_values: ActionValues, gradient: Tensor) -> Tensor:
        """Unit-free net gains, for one gradient or for one per row."""
        weights = (self.relative(gradient) / self.units.to(gradient)).to(action_values.effects)
        if weights.dim() == 1:
            return torch.tensordot(weights, action_values.effects, 1)
        return (weights.T[..., None, None] * action_values.effects).sum(0)

    def choice(
        self, action_values: ActionValues, action_set: ActionSet, gradient: Tensor
    ) -> Choice:
        x = action_values.subjects.x
        prices = 2 * (self.relative(gradient) - self.relative(self.usual_gradient.to(gradient)))
        candidate = action_set.options.to(x)[action_values.option][..., 2:]
        if self.pair_columns:
            candidate = x[:, None, list(self.pair_columns)]
        doses = self.value_model.models.logging.doses
        place = x.new_full((1,), 0.5)
        if doses is not None:
            place = ((action_set.doses - doses.lower[0]) / (doses.upper[-1] - doses.lower[0])).to(x)
        gain = (
            self.gains(action_values, gradient)
            if self.reads_gains
            else torch.zeros_like(action_values.effects[0])
        )
        subject = torch.cat([x, prices.to(x).expand(len(x), -1)], 1)
        return Choice(
            subject, candidate, 0.02 + 0.96 * place.clamp(0, 1), gain, action_values.allowed
        )

    def logits(
        self, action_values: ActionValues, action_set: ActionSet, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        params = {key: value.to(action_values.effects) for key, value in self.params.items()}
        choice = self.choice(action_values, action_set, gradient)
        return self.policy.logits(params, choice, self.learned)

    def decide(self, action_values: ActionValues, action_set: ActionSet, gradient: Tensor) -> Plan:
        """The policy's most probable action for each subject, treating those who gain."""
        whom, action = self.logits(action_values, action_set, gradient)
        best = action.flatten(1).argmax(1)
        rows = torch.arange(len(best), device=best.device)
        slot, dose = best // len(action_set.doses), best % len(action_set.doses)
        possible = action_values.allowed[rows, slot, dose]
        priority = (whom[rows, slot, dose].double() / self.policy.gain_weight).where(
            possible, -torch.inf
        )
        in_range = action_values.subjects.in_range
        return Plan(
            treat=possible & ((priority > 0) | self.value_model.treats_everyone),
            option=action_values.option.expand(len(best), -1)[rows, slot],
            dose=action_set.doses.to(best.device)[dose],
            priority=priority,
            effects=action_values.effects[:, rows, slot, dose].T.double() * possible[:, None],
            level=action_values.level,
            familiar=action_values.familiar & (True if in_range is None else in_range),
        )
