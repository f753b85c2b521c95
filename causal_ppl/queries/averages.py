"""Doubly robust averages from a fitted NESTER, and the scores behind them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.diagnostics.own_effects import refuse_own_effects
from causal_ppl.frames.groups import read_groups
from causal_ppl.frames.table import listing, require_choice
from causal_ppl.frames.treatments import Action, Treatments
from causal_ppl.inference.estimation.average_effects import (
    Groups,
    average_effects,
    average_outcomes,
    effect_differences,
)
from causal_ppl.inference.estimation.complier_effects import complier_differences, complier_effects
from causal_ppl.inference.estimation.dose_slope import dose_slope
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.queries import out_of_core
from causal_ppl.queries.analysis import Analysis
from causal_ppl.queries.effects import mixture_of, refuse_instrument, targets


def average_effect(
    analysis: Analysis,
    data: Any = None,
    *,
    target: str = "all",
    by: Any = None,
    scale: str = "difference",
    doses: Sequence[float] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """The cross-fitted doubly robust average effect of each arm, or dose, against the control.

    Args:
        data: Logged rows, in memory or in a Dask DataFrame; by default the fitted ones.
        target: Average over `"all"`, the `"treated"`, the `"control"` or the `"overlap"`.
        by: A pre-treatment column, a Series on the data's index, or a list of them, for a row per
            group. `group_differences` tests whether the groups differ.
        scale: The `"difference"`, the `"ratio"` or the `"odds_ratio"` of the means.
        doses: For a continuous treatment, which doses; by default a spread of logged ones.
        prob: The interval's mass.

    With an instrument it is the effect on compliers, whose share is `compliers`.
    """
    return average_effect_estimates(analysis, data, target, by, scale, doses).table_with_df(prob)


def average_effect_estimates(
    analysis: Analysis,
    data: Any = None,
    target: str = "all",
    by: Any = None,
    scale: str = "difference",
    doses: Any = None,
) -> Estimates:
    treatments = Treatments.of(analysis.schema)
    if target != "all":
        refuse_instrument(analysis, f"target={target!r}")
    require_choice(target, targets(analysis), "target")
    require_choice(scale, ("difference", "ratio", "odds_ratio"), "scale")
    if scale != "difference":
        refuse_instrument(analysis, f"scale={scale!r}")
    if scale == "odds_ratio" and mixture_of(analysis).family.bounds != (0.0, 1.0):
        raise ValueError("An odds ratio needs an outcome of 0 and 1. Use scale='ratio'.")
    actions, index = treatments.listed(doses, with_control=False)
    data = out_of_core.source(analysis, data)
    question = partial(_average_effects, actions, index, target, by, scale)

    def compute() -> Estimates:
        return out_of_core.answer(analysis, data, question, by)

    # Groups can be small enough to describe one subject, so they are never stored.
    if by is not None:
        return compute()
    return analysis.summary(data, ("average_effect", target, scale, tuple(index)), compute)


def _average_effects(
    actions: list[Action],
    index: pd.Index,
    target: str,
    by: Any,
    scale: str,
    analysis: Analysis,
    data: Any,
) -> Estimates:
    nuisance, groups = _grouped(analysis, data, by, actions)
    if analysis.schema.roles.take_up:
        return complier_effects(nuisance, index, groups)
    estimands = [MeanOutcome(*action) for action in actions]
    baseline = MeanOutcome(*Treatments.of(analysis.schema).read(None, "control"))
    return average_effects(nuisance, estimands, baseline, index, target, groups, scale)


def _grouped(
    analysis: Analysis, data: Any, by: Any, actions: list[Action]
) -> tuple[Nuisance, Groups | None]:
    rows = analysis.rows(data)
    if by is None:
        return analysis.comparable(rows), None
    codes, labels = read_groups(rows, by, analysis.schema.roles)
    groups = Groups(torch.from_numpy(codes).to(analysis.device), labels)
    nuisance = analysis.comparable(rows)
    control = Treatments.of(analysis.schema).read(None, "control")
    against = [(action, control) for action in actions]
    refuse_own_effects(groups.codes, analysis.fitted.models, nuisance, against)
    return nuisance, groups


def group_differences(
    analysis: Analysis,
    data: Any = None,
    *,
    by: Any,
    reference: Any = None,
    doses: Sequence[float] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """Whether the groups of `average_effect(by=...)` differ: each one's effect less the others'.

    `p_value` is multiplied by the number of comparisons (Bonferroni), so the smallest one tests
    that any groups differ. The intervals are for one comparison at a time.

    Args:
        data: Logged rows; by default the fitted ones.
        by: As for `average_effect`.
        reference: The group to set each other one against; by default, all the other rows.
        doses: As for `average_effect`.
        prob: The interval's mass.
    """
    treatments = Treatments.of(analysis.schema)
    actions, index = treatments.listed(doses, with_control=False)
    nuisance, groups = _grouped(analysis, data, by, actions)
    if groups is None or len(groups.labels) < 2:
        raise ValueError("`by` must give two groups or more to compare.")
    labels = groups.labels.tolist()
    if reference is not None and reference not in labels:
        raise ValueError(f"reference={reference!r} is not a group. Use one of {listing(labels)}.")
    estimands = [MeanOutcome(*action) for action in actions]
    baseline = MeanOutcome(*treatments.read(None, "control"))
    place = None if reference is None else labels.index(reference)
    if analysis.schema.roles.take_up:
        return complier_differences(nuisance, index, groups, place).table_with_df(prob)
    found = effect_differences(nuisance, estimands, baseline, index, groups, place)
    return found.table_with_df(prob)


def cross_fitted(analysis: Analysis, treatment: Any = None, baseline: Any = None) -> pd.DataFrame:
    """A row for each fitted row, on its index, from the refits that never saw it.

    With two arms both arguments may be left out. `baseline` defaults to the control.

    Returns:
        `effect`; the predicted `outcome_treatment` and `outcome_baseline`; `propensity`, the chance
        of the treatment or of its bin of doses; and the doubly robust `score`, whose mean, weighted
        if there are weights, is `average_effect`. Other rows' outcomes shaped each `effect`, so
        test it with `heterogeneity`, and not by regressing `score` on it.
    """
    treatments, rows = Treatments.of(analysis.schema), analysis.rows(None)
    action, nuisance = treatments.read(treatment, "treatment"), analysis.comparable(rows)
    given, other = (
        MeanOutcome(*side).score(nuisance)
        for side in (action, treatments.read(baseline, "control"))
    )
    chance = nuisance.probability(action[0])[0]
    if analysis.schema.actions.doses:
        chance = nuisance.each(
            lambda m, log, _: m.logging.dose_probability(log, log.given(*action).dose)[:1]
        )[0]
    columns = {
        "effect": (given - other).plug_in[:, 0],
        "propensity": chance,
        "outcome_treatment": given.plug_in[:, 0],
        "outcome_baseline": other.plug_in[:, 0],
        "score": (given - other).values[:, 0].where(nuisance.had_a_chance, torch.nan),
    }
    if analysis.schema.roles.take_up:
        contrast = Contrast.constant(None, nuisance, action, treatments.read(baseline, "control"))
        scores = contrast.score.values @ contrast.coefficients
        columns |= {
            "effect": contrast.predicted,
            "score": scores.where(nuisance.had_a_chance, torch.nan),
        }
    place = rows.place[rows.keep]
    return pd.DataFrame(
        {k: v.cpu().numpy()[place] for k, v in columns.items()}, rows.index[rows.keep]
    )


def average_outcome(
    analysis: Analysis,
    data: Any = None,
    *,
    doses: Sequence[float] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """The doubly robust mean outcome if everyone got each arm, or each dose.

    `model_only` is the share of an estimate that no comparable logged row corrects.
    """
    refuse_instrument(analysis, "`average_outcome`")
    actions, index = Treatments.of(analysis.schema).listed(doses, with_control=True)

    def compute() -> Estimates:
        estimands = [MeanOutcome(*action) for action in actions]
        return average_outcomes(analysis.comparable(analysis.rows(data)), estimands, index)

    estimates = analysis.summary(data, ("average_outcome", tuple(index)), compute)
    bounds = mixture_of(analysis).family.bounds
    estimates = replace(estimates, estimate=estimates.estimate.clip(*bounds), bounds=bounds)
    return estimates.table_with_df(prob)


def average_slope(analysis: Analysis, data: Any = None, *, prob: float = 0.95) -> pd.DataFrame:
    """The change in the outcome for each further unit of dose, with a `p_value` against zero.

    It averages the slope over subjects and doses, weighting each by how much the dose varied there
    between like subjects. If the response is a line, it is that line's slope.
    """
    doses = analysis.schema.actions.doses
    if doses is None:
        raise ValueError("`average_slope` needs a continuous treatment. Use `average_effect`.")

    def compute() -> Estimates:
        slope = dose_slope(analysis.nuisance(analysis.rows(data)))
        index = pd.Index([doses.feature.source], name="treatment")
        return Estimates.of([Estimate.weighted_sum([1 / doses.feature.scale], [slope])], index)

    estimates = analysis.summary(data, ("average_slope",), compute)
    return replace(estimates, extra={"p_value": estimates.p_value}).table_with_df(prob)


def score(analysis: Analysis, data: Any, y: None = None) -> float:
    """How much of the mean squared effect the estimates explain on held-out rows.

    It is the drop in squared error against doubly robust scores, from predicting no effect to
    predicting `effect`. The scores come from default models cross-fitted on these rows alone.
    """
    (rows, fitted), treatments = (
        analysis.held_out(analysis.rows(data))[0],
        Treatments.of(analysis.schema),
    )
    reference = analysis.reference(rows.log).comparable()
    weight = reference.log.weight
    baseline, gains = treatments.read(None, "control"), []
    for action in treatments.listed(None, with_control=False)[0]:
        scores = Contrast.constant(None, reference, action, baseline).scores
        predicted = fitted.models.effect(rows.log, action, baseline)[:, 0]
        gains.append(float(weight @ (predicted * (2 * scores - predicted)) / weight.sum()))
    return float(np.mean(gains))
