"""Recommendations from a fitted CTPM."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import pandas as pd

from causal_ppl.frames.blocks import is_lazy
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.table import as_table
from causal_ppl.inference.assignment.pyro_models import Assignment, assignment_models
from causal_ppl.inference.policy.allocation.allocator import flag_unsound
from causal_ppl.inference.policy.allocation.exploration import explored
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.pyro_model import PolicyModel
from causal_ppl.queries import dask_frames
from causal_ppl.queries.requests import Campaign, PolicyAnalysis, Request
from causal_ppl.reporting import recommendations


def decision_of(analysis: PolicyAnalysis) -> DecisionRule:
    return analysis.fitted.policy.decision


def doses_of(analysis: PolicyAnalysis) -> Doses:
    if analysis.schema.actions.doses is None:
        raise ValueError("This needs a model that was fitted with `dose`.")
    return analysis.schema.actions.doses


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


def recommend(
    analysis: PolicyAnalysis,
    data: Any,
    *,
    share: float | None = None,
    budget: Mapping[Hashable, float] | None = None,
    capacity: Mapping[Any, int] | None = None,
    eligible: Any = None,
    at_most: Mapping[Hashable, Mapping[Any, int]] | None = None,
    at_least: Mapping[Hashable, Mapping[Any, int]] | None = None,
    candidates: Any = None,
    doses: Sequence[float] | None = None,
    explore: float | None = None,
    random_state: int | None = None,
) -> pd.DataFrame:
    """Whom to treat and how, on the index of `data`; lazily for a Dask frame.

    Args:
        data: Subjects. Only pre-treatment columns are read. If the fit had `weights` and they have
            that column too, limits count each row by its weight over the mean one.
        share: The largest share of rows to treat. Ties are drawn by lot, never by position.
        budget: The largest expected total of an outcome, or of `"cost"`, over these rows.
        capacity: The most rows that may get each candidate or arm. Those not named have no limit.
        eligible: Who may be treated: a boolean Series or a column's name, or a boolean frame with
            a column for each candidate.
        at_most: The most rows to treat in some groups, as `{column: {label: rows}}`.
        at_least: The fewest, in the same form.
        candidates: A catalogue, or a list of ids or arms, to choose among.
        doses: The doses to choose among; by default a grid over the logged ones.
        explore: The share of decisions to make at random, within the limits. Half of those are
            held out, and the rest get a random eligible action.
        random_state: The seed for `explore`. By default it follows from the fit and the rows.

    Returns:
        `treat`; the `candidate` and `dose` that treating the row would mean; the expected gain in
        the objective from that (`score`) and in each outcome (`effect_<outcome>`); `supported`;
        and `model_only`, true for a candidate that was never logged. With `explore`, also the
        chances of what was done: `propensity`, `candidate_propensity` and `dose_propensity`.
    """
    request = Request(share, budget, capacity, eligible, at_most, at_least, candidates, doses)
    campaign = request.campaign(analysis)
    if explore is not None:
        seed = _exploring_seed(campaign, request, explore, random_state)
        work = partial(_explored, share=float(explore), seed=seed)
        if is_lazy(data) and campaign.allocator.limits.binds:
            raise ValueError("`explore` under limits needs the rows in memory. Compute the frame.")
    elif is_lazy(data) and (campaign.allocator.limits.binds or _has_pairs(campaign)):
        return dask_frames.allocate(data, campaign)
    else:
        work = partial(_recommended)
    if is_lazy(data):
        return dask_frames.map_campaign(data, campaign, work)
    data = as_table(data)
    with analysis.bar("recommending", len(data), "row") as bar:
        return work(replace(campaign, allocator=replace(campaign.allocator, bar=bar)), data)


def _has_pairs(campaign: Campaign) -> bool:
    return campaign.analysis.schema.roles.subject is not None


def _recommended(campaign: Campaign, data: Any) -> pd.DataFrame:
    index, subjects = campaign.read(data)
    campaign.restrictions.require_groups(subjects.groups)
    plan, gradient = campaign.allocator.plan(subjects)
    flag_unsound(campaign.allocator.decision, plan, subjects.weight)
    return campaign.table(index, plan, gradient)


def _exploring_seed(campaign: Campaign, request: Request, explore: Any, random_state: Any) -> int:
    """After refusing what could not be logged with known chances."""
    if not isinstance(explore, Real) or not 0 <= float(explore) <= 1:
        raise ValueError(f"`explore` must lie in [0, 1], such as 0.1, not {explore!r}.")
    if not (
        random_state is None or (isinstance(random_state, Integral) and int(random_state) >= 0)
    ):
        raise ValueError(f"`random_state` must be an integer from 0, not {random_state!r}.")
    if _has_pairs(campaign):
        raise ValueError("`explore` cannot give each `subject` one pair. Fit without `subject`.")
    fitted, doses = campaign.analysis.fitted, campaign.analysis.schema.actions.doses
    if doses is not None and not doses.discrete:
        if request.doses is not None:
            raise ValueError("`explore` draws a continuous dose from its range. Leave out `doses`.")
        control = campaign.allocator.decision.value_model.control_dose
        if control is not None and doses.width_at(control) > 0:
            raise ValueError(
                "`explore` would hold rows out at the control dose, which few logged rows had. "
                "Fit without `control`."
            )
    return fitted.seed ^ fitted.fingerprint.total if random_state is None else int(random_state)


def _explored(campaign: Campaign, data: Any, share: float, seed: int) -> pd.DataFrame:
    index, subjects = campaign.read(data, counted=True)
    campaign.restrictions.require_groups(subjects.groups)
    plan, gradient, chances = explored(campaign.allocator, subjects, share, seed)
    flag_unsound(campaign.allocator.decision, plan, subjects.weight)
    table, schema = campaign.table(index, plan, gradient), campaign.analysis.schema
    has_control_dose = campaign.allocator.decision.value_model.control_dose is not None
    return recommendations.with_chances(table, chances, schema.roles.control, has_control_dose)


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


def dose_response(
    analysis: PolicyAnalysis, data: Any, *, doses: Sequence[float] | None = None, prob: float = 0.95
) -> pd.DataFrame:
    """Each subject's effect on each outcome at each dose, with that subject's candidate.

    Indexed by the data's index, then `dose` and `outcome`. These are the outcome models'
    estimates; `evaluate` gives ones that do not depend on those models being right.
    """
    doses_of(analysis)
    (index, subjects), policy = Campaign.unlimited(analysis).read(data), analysis.fitted.policy
    given, decision = subjects.given(policy.allocator().plan(subjects)[0].option), policy.decision
    action_set = Request(doses=doses).offered(analysis)[1]
    return recommendations.dose_response(decision, given, action_set, index).table(prob)


def embed(analysis: PolicyAnalysis, data: Any) -> recommendations.Embeddings:
    """The policy's unit-length embeddings of these subjects, and of the candidates."""
    index, subjects = Campaign.unlimited(analysis).read(data)
    return recommendations.embeddings(
        decision_of(analysis), subjects, index, analysis.schema.actions
    )
