"""A trained decision rule, and how it sees a log."""

from dataclasses import dataclass, replace

from causal_ppl.frames.log import KnownPropensities, Log
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.policy.action_values import ActionSet
from causal_ppl.inference.policy.allocation.allocator import Allocator
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.constant_actions import ConstantActions
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.plans import Plan


@dataclass(frozen=True)
class TrainedPolicy:
    """A trained decision rule, with the models that can evaluate it on other rows."""

    models: Models
    decision: DecisionRule
    action_set: ActionSet
    constants: ConstantActions
    columns: tuple[int, ...] | None  # the encoded policy covariates, if they are not all

    def subjects(self, log: Log) -> Log:
        """What the policy may read of a log."""
        return acting_view(log, self.columns)

    def with_models(self, models: Models) -> TrainedPolicy:
        """Decisions follow them too, unless they have models of their own on fewer columns."""
        values = self.decision.value_model
        values = replace(values, models=models) if self.columns is None else values
        return replace(self, models=models, decision=replace(self.decision, value_model=values))

    def allocator(self) -> Allocator:
        """With no limits."""
        return Allocator(self.decision, self.action_set, Limits.unlimited(self.decision))

    def plan(self, log: Log) -> Plan:
        return self.allocator().plan(self.subjects(log))[0]


def acting_view(log: Log, columns: tuple[int, ...] | None) -> Log:
    x = log.x if columns is None else log.x[:, list(columns)]
    return replace(log.with_public_levels(), x=x, propensity=None, known=KnownPropensities())
