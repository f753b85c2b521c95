"""A fitted CTPM under other prices."""

from dataclasses import replace

from causal_ppl.frames import known, plans
from causal_ppl.frames.table import as_frame, present
from causal_ppl.inference.fitted import FittedPolicy
from causal_ppl.inference.policy import repricing
from causal_ppl.models.objective import Goal
from causal_ppl.queries.requests import PolicyAnalysis, require_present_format


def repriced(analysis: PolicyAnalysis, asked: Goal) -> PolicyAnalysis:
    """Stored results are dropped, since they were of the old objective."""
    decision, schema = analysis.fitted.policy.decision, analysis.schema
    require_present_format(analysis, "repriced")
    goal, kept = repricing.goal_beside(decision, asked)
    for name, follow_up in asked.follow_ups.items():
        if follow_up != schema.roles.follow_up(name):
            raise ValueError(
                f"The effect on {name!r} must keep the `event`, `horizon` and `measure` that it "
                "was fitted with. Refit to change them."
            )
    amounts = tuple(cost.amount for cost in goal.costs)
    schema = replace(schema, roles=replace(schema.roles, costs=amounts))
    charges = plans.option_charges(amounts, schema.actions)

    def changed(fitted: FittedPolicy) -> FittedPolicy:
        policy = repricing.repriced(fitted.policy, goal, kept, charges)
        return replace(fitted, schema=schema, policy=policy, summaries={})

    training, names = analysis.training, [name for name in amounts if isinstance(name, str)]
    if training is not None and training.holdout is not None:
        rows, split = training.rows, training.holdout
        if len(present(rows.table, names)) < len(names):  # these rows cannot be valued any more
            return replace(analysis, fitted=changed(analysis.fitted), training=None)
        own = known.read_charges(as_frame(rows.table, names).iloc[rows.source], amounts)
        training = replace(
            training,
            rows=replace(rows, log=replace(rows.log, charges=own.to(analysis.device))),
            holdout=replace(split, fitted=changed(split.fitted)),
            cross_fitted=None,
        )
    return replace(analysis, fitted=changed(analysis.fitted), training=training)
