"""How a policy that was saved in format 1 decides. Its factors were trained to read the prices."""

from dataclasses import dataclass

import torch
from torch import Tensor

from causal_ppl.inference.policy.action_values import ActionSet, ActionValues
from causal_ppl.inference.policy.decision_rule import DecisionRule, Utilities
from causal_ppl.models.policy import GAIN_WEIGHT


@dataclass(frozen=True)
class Format1Rule(DecisionRule):
    """The factors add to the gains, or stand alone at a `model_weight` of 0, or are off at 1."""

    def utilities(self, action_values: ActionValues, action_set: ActionSet) -> Utilities:
        params = {key: value.to(action_values.effects) for key, value in self.params.items()}

        def at(gradient: Tensor) -> tuple[Tensor, Tensor]:
            choice = self.choice_among(action_values, action_set, gradient)
            if not self.model_weight:
                choice = choice._replace(gain=torch.zeros_like(choice.gain))
            embedding = self.policy.embed(params, choice.subject)
            sides = self.policy.with_users(params, embedding, choice, choice.gain)
            if self.model_weight == 1:
                return sides
            whom, action = self.policy.log_weights(params, embedding, choice, users=False)
            return sides[0] + whom / GAIN_WEIGHT, sides[1] + action / GAIN_WEIGHT

        return at

    def utility_under(
        self, priority: Tensor, effects: Tensor, net: Tensor, gradient: Tensor
    ) -> Tensor:
        return effects @ self.per_unit(gradient).to(effects) if self.model_weight else priority
