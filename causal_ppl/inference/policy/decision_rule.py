"""A trained policy applied to action values at given prices."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from causal_ppl.inference.policy.action_values import ActionSet, ActionValueModel, ActionValues
from causal_ppl.inference.policy.plans import Plan
from causal_ppl.inference.policy.spend_curves import SpendCurve
from causal_ppl.models.objective import Goal
from causal_ppl.models.policy import Choice, Policy

# From a net gradient to each action's utility: for whom to treat, and for which action.
Utilities = Callable[[Tensor], tuple[Tensor, Tensor]]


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
    calibration: tuple[SpendCurve, ...]  # for each quantity
    pair_columns: tuple[int, ...] = ()
    model_weight: float = 1.0  # of the outcome models' gains; the policy's factors have the rest
    first_gradient: Tensor | None = None  # what the factors were trained for, if prices changed

    @property
    def training_gradient(self) -> Tensor:
        return self.usual_gradient if self.first_gradient is None else self.first_gradient

    @property
    def relevance(self) -> float:
        """How much of a mistake about the training objective is one about the present one."""
        if self.first_gradient is None:
            return 1.0
        outcomes = slice(len(self.goal.outcomes))
        now, then = (self.relative(g)[outcomes] for g in (self.usual_gradient, self.first_gradient))
        return max(float(now @ then / (then @ then).clamp(min=1e-300)), 0.0)

    def relative(self, gradient: Tensor) -> Tensor:
        """The gradient per typical size, scaled so that a typical gain is about one."""
        scaled = gradient * self.units.to(gradient)
        return scaled / scaled.norm(dim=-1, keepdim=True).clamp(min=1e-300)

    def gains(self, action_values: ActionValues, gradient: Tensor) -> Tensor:
        """Unit-free net gains."""
        return torch.tensordot(
            self.per_unit(gradient).to(action_values.effects), action_values.effects, 1
        )

    def per_unit(self, gradient: Tensor) -> Tensor:
        """The typical gains that one of each quantity is worth."""
        return self.relative(gradient) / self.units.to(gradient)

    def unpriced(self, gradient: Tensor) -> float:
        """How much of the usual objective a net gradient holds. The rest is prices."""
        usual = self.relative(self.usual_gradient)
        ratios = (self.relative(gradient) / usual)[usual != 0]
        return float(ratios.min().clamp(0, 1)) if len(ratios) else 1.0

    def choice(
        self,
        subjects: tuple[Tensor, Tensor],
        action_set: ActionSet,
        gradient: Tensor,
        gain: Tensor,
        allowed: Tensor,
    ) -> Choice:
        """For the subjects' covariates and options."""
        x, option = subjects
        prices = 2 * (self.relative(gradient) - self.relative(self.usual_gradient))
        candidate = action_set.options.to(x)[option][..., 2:]
        if self.pair_columns:
            candidate = x[:, None, list(self.pair_columns)]
        doses = self.value_model.models.logging.doses
        place = x.new_full((1,), 0.5)
        if doses is not None:
            place = ((action_set.doses - doses.lower[0]) / (doses.upper[-1] - doses.lower[0])).to(x)
        subject = torch.cat([x, prices.to(x).expand(len(x), -1)], 1)
        return Choice(subject, candidate, 0.02 + 0.96 * place.clamp(0, 1), gain, allowed)

    def choice_among(self, values: ActionValues, action_set: ActionSet, gradient: Tensor) -> Choice:
        subjects, gain = (values.subjects.x, values.option), self.gains(values, gradient)
        return self.choice(subjects, action_set, gradient, gain, values.allowed)

    def utilities(self, action_values: ActionValues, action_set: ActionSet) -> Utilities:
        """The blend of the outcome models' gains and the factors', less prices on what is spent."""
        params = {key: value.to(action_values.effects) for key, value in self.params.items()}
        usual = self.choice_among(action_values, action_set, self.training_gradient)
        embedding = self.policy.embed(params, usual.subject)
        disagreement = self.policy.utilities(params, embedding, usual) - usual.gain

        def at(gradient: Tensor) -> tuple[Tensor, Tensor]:
            choice = usual
            if not gradient.equal(self.training_gradient):
                choice = self.choice_among(action_values, action_set, gradient)
            weight = (1 - self.model_weight) * self.relevance * self.unpriced(gradient)
            blend = choice.gain.add(disagreement, alpha=weight)
            return self.policy.with_users(params, embedding, choice, blend)

        return at

    def priorities(self, whom: Tensor, action: Tensor) -> Tensor:
        """One scale for both: no action ranks nearer the best than a user's factors put it."""
        if not self.policy.has_users:
            return whom
        best, place = action.flatten(1).max(1, keepdim=True)
        return whom.minimum(action + (whom.flatten(1).gather(1, place) - best)[..., None])

    def utility_under(
        self, priority: Tensor, effects: Tensor, net: Tensor, gradient: Tensor
    ) -> Tensor:
        """The utility under `gradient` of actions that have this priority at the `net` one."""
        own = priority - effects @ self.per_unit(net).to(effects)
        own = own * (self.unpriced(gradient) / max(self.unpriced(net), 1e-4))
        return effects @ self.per_unit(gradient).to(own) + own

    def decide(
        self, action_values: ActionValues, action_set: ActionSet, whom: Tensor, action: Tensor
    ) -> Plan:
        """From `utilities`: the best action for each subject, treating those who gain."""
        return self.taking(action_values, action_set, action.flatten(1).argmax(1), whom)

    def taking(
        self, action_values: ActionValues, action_set: ActionSet, best: Tensor, whom: Tensor
    ) -> Plan:
        """The plan with the action at this place in each row's flattened table."""
        rows = torch.arange(len(best), device=best.device)
        slot, dose = best // len(action_set.doses), best % len(action_set.doses)
        possible = action_values.allowed[rows, slot, dose]
        priority = whom[rows, slot, dose].double().where(possible, -torch.inf)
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
