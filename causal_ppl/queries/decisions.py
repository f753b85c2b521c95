"""Recommendations and their value from a fitted CTPM."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames import plans
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.frames.rows import Rows
from causal_ppl.frames.treatments import read_doses
from causal_ppl.inference.assignment.pyro_models import Assignment, assignment_models
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.inference.fitted import FittedPolicy
from causal_ppl.inference.policy import curves as policy_curves
from causal_ppl.inference.policy.action_values import ActionSet
from causal_ppl.inference.policy.allocation import Allocator, Limits, flag_unsound
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.evaluation import BUILT_IN_POLICIES, Evaluator
from causal_ppl.inference.policy.plans import Plan, StochasticPlan
from causal_ppl.inference.policy.pyro_model import PolicyModel
from causal_ppl.inference.policy.trained_policy import TrainedPolicy
from causal_ppl.queries import dask_frames
from causal_ppl.queries.analysis import Analysis
from causal_ppl.reporting import recommendations

PolicyAnalysis = Analysis[FittedPolicy]

SCORE_SHARE = 0.2


@dataclass(frozen=True)
class Trial:
    """Held-out rows, the policy that did not see them, and their scores."""

    rows: Rows
    policy: TrainedPolicy
    evaluator: Evaluator

    @classmethod
    def of(cls, analysis: PolicyAnalysis, data: Any) -> Trial:
        rows, fitted = analysis.held_out(data)[0]
        policy, nuisance = fitted.policy, analysis.unseen_by(fitted, rows.log)
        return cls(rows, policy, Evaluator(nuisance, policy.decision, policy.action_set.charges))

    def prorated(self, limits: Limits) -> Limits:
        return limits.scaled(len(self.rows.log) / self.rows.offered)

    def plan(self, limits: Limits | None = None) -> Plan:
        return self.policy.plan(self.rows.log, limits and self.prorated(limits))

    def chances(self, plan: Plan) -> StochasticPlan:
        return StochasticPlan.before_the_lot(plan, self.policy.subjects(self.rows.log))


def decision_of(analysis: PolicyAnalysis) -> DecisionRule:
    return analysis.fitted.policy.decision


def doses_of(analysis: PolicyAnalysis) -> Doses:
    if analysis.schema.actions.doses is None:
        raise ValueError("This needs a model that was fitted with `dose`.")
    return analysis.schema.actions.doses


def needed_share(analysis: PolicyAnalysis, share: Any = None, budget: Any = None) -> float | None:
    """The share for a summary: the caller's, or a default if the objective needs a limit."""
    decision = decision_of(analysis)
    is_free = decision.goal.objective.is_linear or decision.value_model.treats_everyone
    return share if share is not None or budget or is_free else SCORE_SHARE


def limits_key(share: Any, budget: Any) -> tuple:
    return share, tuple((budget or {}).items())


def model(analysis: PolicyAnalysis) -> PolicyModel:
    """The policy as a Pyro model: priors on its weights, and the objective as a factor."""
    training = analysis.training
    return PolicyModel(analysis.fitted.policy, training.rows.log if training else None)


def model_weight(analysis: PolicyAnalysis) -> float:
    """The outcome models' weight in decisions, from 0 to 1. The policy's factors have the rest."""
    return decision_of(analysis).model_weight


def assignment(analysis: PolicyAnalysis) -> Assignment:
    """The fitted Pyro models of the logged `arm`, `candidate` and `dose`, and their `params`."""
    return assignment_models(analysis.fitted.models.logging)


def _subjects(analysis: PolicyAnalysis, data: Any, counted: bool = False) -> tuple[pd.Index, Log]:
    index, subjects = analysis.schema.read_subjects(data, counted)
    in_range = subjects.in_range & analysis.in_region(subjects.x)  # type: ignore[operator]
    return index, replace(subjects, in_range=in_range).to(analysis.device)


def _action_set(analysis: PolicyAnalysis, candidates: Any, doses: Any) -> tuple[Actions, ActionSet]:
    actions, usual = analysis.schema.actions, analysis.fitted.policy.action_set
    if doses is not None:
        if actions.doses is None:
            raise ValueError("`doses` needs a model that was fitted with `dose`.")
        given = read_doses(doses, actions.doses.feature.source)
        usual = replace(usual, doses=actions.doses.encode(given))
    if candidates is None:
        return actions, usual
    offered, same = actions.restricted(candidates)
    charges = plans.option_charges(analysis.schema.roles.costs, offered)
    shares = analysis.fitted.models.logging.option.shares
    return offered, ActionSet.of(
        offered.options, same, actions.options, shares, charges, usual.doses
    )


def recommend(
    analysis: PolicyAnalysis,
    data: Any,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    candidates: Any = None,
    doses: Sequence[float] | None = None,
) -> pd.DataFrame:
    """Whom to treat and how, on the index of `data`; lazily for a Dask frame.

    Args:
        data: Subjects. Only pre-treatment columns are read. If the fit had `weights` and they have
            that column too, `share` and `budget` count each row by its weight over the mean one.
        share: The largest share of rows to treat. Ties are drawn by lot, never by position.
        budget: The largest expected total of an outcome, or of `"cost"`, over these rows.
        candidates: A catalogue, or a list of ids or arms, to choose among.
        doses: The doses to choose among; by default a grid over the logged ones.

    Returns:
        `treat`; the `candidate` and `dose` that treating the row would mean; the expected gain in
        the objective from that (`score`) and in each outcome (`effect_<outcome>`); `supported`;
        and `model_only`, true for a candidate that was never logged.
    """
    decision = decision_of(analysis)
    actions, action_set = _action_set(analysis, candidates, doses)
    allocator = Allocator(decision, action_set, Limits.of(decision, share, budget))
    tabulate = partial(recommendations.plan_table, actions, action_set, decision.goal)
    read = partial(_subjects, analysis.without_rows(), counted=allocator.limits.binds)
    if dask_frames.is_lazy(data):
        return dask_frames.allocate(data, allocator, read, tabulate)
    index, subjects = read(data)
    with analysis.bar("recommending") as bar:
        plan, gradient = replace(allocator, bar=bar).plan(subjects)
    flag_unsound(decision, plan, subjects.weight)
    return tabulate(index, plan, gradient)


def spend(analysis: PolicyAnalysis, plan: pd.DataFrame, *, prob: float = 0.95) -> pd.DataFrame:
    """The expected total of each cost under a plan from `recommend`, with an interval.

    The predicted total is corrected by what held-out rows spent under a like budget. The interval
    is for the expected total; what is paid also varies by chance. Rows count alike.
    """
    decision = decision_of(analysis)
    if decision.value_model.treats_everyone:
        raise ValueError("`spend` needs an untreated baseline. `evaluate` has the change in costs.")
    needed = ["treat", *(f"effect_{name}" for name in decision.goal.quantities)]
    if not isinstance(plan, pd.DataFrame) or not set(needed) <= set(plan.columns):
        raise ValueError(f"`plan` must be a frame from `recommend`, with the columns {needed}.")
    return recommendations.spend(decision, plan).table(prob)


def evaluate(
    analysis: PolicyAnalysis,
    data: Any = None,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    compare: Mapping[str, pd.DataFrame] | None = None,
    propensity: Any = None,
    candidate_propensity: Any = None,
    dose_propensity: Any = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """The value per subject of `recommend`'s plan, beside simple policies, on held-out rows.

    Args:
        data: New logged rows. By default, the policy from the training split is evaluated on the
            third of the fitted rows that it did not see, with the budget prorated.
        share: As for `recommend`.
        budget: As for `recommend`.
        compare: Plans of your own by name, as frames like `recommend`'s on the data's index.
        propensity: The chance of treatment under which `data` was logged, in any form that the
            estimator's own setting takes. By default, that setting.
        candidate_propensity: The same for the logged candidate.
        dose_propensity: The same for the logged dose.
        prob: The interval's mass.

    Returns:
        Estimates indexed by (`policy`, `quantity`), with the weights' effective sample size `ess`
        and `pareto_k`. Where `supported` is false the interval is unbounded.
    """
    roles = analysis.schema.roles
    settings = {
        "propensity": (propensity, "treatment", roles.treatment),
        "candidate_propensity": (candidate_propensity, "candidate", roles.candidate),
        "dose_propensity": (dose_propensity, "dose", roles.dose),
    }
    for name, (value, role, column) in settings.items():
        if value is not None and (data is None or column is None):
            raise ValueError(f"`{name}` needs `data`, and a model that was fitted with `{role}`.")
        if value is not None:
            analysis = analysis.logged_under(**{name: value})
    return plan_values(analysis, data, share, budget, compare).table(prob)


def plan_values(
    analysis: PolicyAnalysis,
    data: Any = None,
    share: Any = None,
    budget: Any = None,
    compare: Any = None,
) -> Estimates:
    limits = Limits.of(decision_of(analysis), share, budget)
    if taken := [name for name in compare or {} if name in BUILT_IN_POLICIES]:
        raise ValueError(
            f"The plan name {taken[0]!r} is used by `evaluate` itself. Choose another."
        )

    def compute() -> Estimates:
        trial = Trial.of(analysis, data)
        log, decision, actions = trial.rows.log, trial.policy.decision, analysis.schema.actions
        theirs = {
            name: StochasticPlan(
                *(t.to(analysis.device) for t in plans.read_plan(name, plan, trial.rows, actions))
            )
            for name, plan in (compare or {}).items()
        }
        plan = trial.plan(limits)
        flag_unsound(decision, plan, log.weight)
        ours = [
            trial.chances(plan),
            StochasticPlan.of((trial.plan() if len(limits.amounts) else plan).for_everyone),
            trial.policy.constants.best(decision, trial.prorated(limits), log),
            StochasticPlan.shuffled(plan, log, np.random.default_rng(analysis.fitted.seed)),
        ]
        return trial.evaluator.table(dict(zip(BUILT_IN_POLICIES, ours, strict=True)) | theirs)

    if compare:
        return compute()
    return analysis.summary(data, ("evaluate", *limits_key(share, budget)), compute)


def curves(
    analysis: PolicyAnalysis, data: Any = None, *, prob: float = 0.95
) -> policy_curves.Curves:
    """The objective and each outcome as the treated share grows, on held-out rows."""
    Limits.of(decision_of(analysis), 1.0, None)  # refuses a log with no untreated baseline

    def compute() -> tuple[Estimates, Estimates, object, object]:
        trial = Trial.of(analysis, data)
        return policy_curves.curves(trial.evaluator, trial.plan())

    table, areas, reward, cost = analysis.summary(data, ("curves",), compute)
    return policy_curves.Curves(table.table(prob), areas.table(prob), reward, cost)


def dose_response(
    analysis: PolicyAnalysis, data: Any, *, doses: Sequence[float] | None = None, prob: float = 0.95
) -> pd.DataFrame:
    """Each subject's effect on each outcome at each dose, with that subject's candidate.

    Indexed by the data's index, then `dose` and `outcome`. These are the outcome models'
    estimates; `evaluate` gives ones that do not depend on those models being right.
    """
    doses_of(analysis)
    (index, subjects), decision = _subjects(analysis, data), decision_of(analysis)
    allocator = Allocator(decision, analysis.fitted.policy.action_set, Limits.unlimited(decision))
    given, action_set = (
        subjects.given(allocator.plan(subjects)[0].option),
        _action_set(analysis, None, doses)[1],
    )
    return recommendations.dose_response(decision, given, action_set, index).table(prob)


def embed(analysis: PolicyAnalysis, data: Any) -> recommendations.Embeddings:
    """The policy's unit-length embeddings of these subjects, and of the candidates."""
    index, subjects = _subjects(analysis, data)
    return recommendations.embeddings(
        decision_of(analysis), subjects, index, analysis.schema.actions
    )


def score(analysis: PolicyAnalysis, data: Any, y: None = None) -> float:
    """The plan's objective on held-out rows, negated if it is minimised.

    The doubly robust scores come from default models cross-fitted on these rows alone. An
    objective that needs a limit is scored at a share of 0.2.
    """
    rows, fitted = analysis.held_out(data)[0]
    policy, decision = fitted.policy, fitted.policy.decision
    evaluator = Evaluator(analysis.reference(rows.log), decision, policy.action_set.charges)
    trial = Trial(rows, policy, evaluator)
    plan = trial.chances(trial.plan(Limits.of(decision, needed_share(analysis), None)))
    return decision.goal.sign * evaluator.objective(evaluator.value(plan).effects).value
