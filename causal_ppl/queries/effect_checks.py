"""Diagnostics, the ArviZ export and the report of a fitted NESTER."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.diagnostics import arviz_export
from causal_ppl.diagnostics.contrasts import Contrast, Unavailable
from causal_ppl.frames.log import Log
from causal_ppl.frames.rows import Rows
from causal_ppl.frames.table import require_choice
from causal_ppl.frames.treatments import Treatments
from causal_ppl.inference.ensemble.model_averaging import member_fit
from causal_ppl.inference.estimation.complier_models import ComplierModels
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.fitted import Fitted
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.queries import averages, checks, effects, explanations, out_of_core, survival
from causal_ppl.queries.analysis import Analysis
from causal_ppl.reporting import pages
from causal_ppl.reporting.effect_report import Effects, effect_report
from causal_ppl.reporting.findings import label

if TYPE_CHECKING:
    from xarray import DataTree

MEAN_ROWS = 500_000


def heterogeneity(
    analysis: Analysis,
    data: Any = None,
    *,
    treatment: Any = None,
    baseline: Any = None,
    covariates: Sequence[Hashable] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """Whether effects differ between subjects as predicted, on rows that no search has seen.

    Args:
        data: New logged rows. By default each refit is tested on the half of the fitted rows
            that it never saw, and the results are averaged.
        treatment: One arm or dose. By default each arm, or the upper quartile of doses.
        baseline: By default the control or, for doses without one, their lower quartile.
        covariates: Those to project the effect on, with all the rows. By default up to 20
            columns are chosen, and projected on the held-out rows.
        prob: The interval's mass.

    Returns:
        Estimates indexed by (`check`, `treatment`, `term`), each with a two-sided `p_value`
        against zero and the value that was `predicted`. The checks are `rate` (its `qini` is
        the test to read), its `curve`, `calibration` and `projection`.
    """
    pairs = effects.pairs(analysis, treatment, baseline)

    def on(rows: Rows, fitted: Fitted) -> list[Contrast]:
        return _contrasts(pairs, analysis.unseen_by(fitted, rows.log).comparable(), fitted)

    def contrasts() -> Iterator[list[Contrast]]:
        return (on(*split) for split in analysis.held_out(analysis.rows(data)))

    def whole() -> list[Contrast]:
        return _contrasts(pairs, analysis.comparable(analysis.rows(data)), analysis.fitted)

    key = tuple(pairs.items())
    return checks.heterogeneity_table(analysis, data, covariates, prob, key, contrasts, whole)


def _contrasts(pairs: dict, nuisance: Nuisance, fitted: Fitted) -> list[Contrast]:
    """Each with the effects that this fit gives as its forecast."""
    log = nuisance.log.with_public_levels()
    return [
        replace(
            Contrast.constant(name, nuisance, *pair),
            forecast=fitted.models.effect(log, *pair)[:, 0],
        )
        for name, pair in pairs.items()
    ]


def subject_contrasts(analysis: Analysis, data: Any) -> tuple[Rows, list[Contrast]]:
    """Rows, and the effects on them that a plot by covariate shows."""
    rows, pairs = analysis.rows(data), effects.pairs(analysis, None, None)
    contrasts = _contrasts(pairs, analysis.comparable(rows), analysis.fitted)
    mixture = effects.mixture_of(analysis)
    if mixture.chains is None:
        return rows, contrasts
    log = analysis.fitted.models.logging.with_features(rows.log.with_public_levels())
    means = (
        mixture.moments(*analysis.fitted.models.sides(log, *pair))[0] for pair in pairs.values()
    )
    return rows, [replace(c, forecast=mean) for c, mean in zip(contrasts, means, strict=True)]


def sensitivity(
    analysis: Analysis,
    data: Any = None,
    *,
    benchmark: Any = None,
    cf_y: float = 0.03,
    cf_d: float = 0.03,
    target: str = "all",
    doses: Sequence[float] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """How far a confounder that was not measured could move each `average_effect`.

    Args:
        data: Logged rows; by default the fitted ones.
        benchmark: Covariates, or lists of them, whose strength the confounder is to have. By
            default, three of the strongest.
        cf_y: The share of the outcome's residual variance that the `given` confounder explains.
        cf_d: The share of the weights' variance that it explains.
        target: As for `average_effect`.
        doses: As for `average_effect`.
        prob: The interval's mass.

    Returns:
        A row per (`treatment`, `confounder`). The effect lies from `bound_lower` to
        `bound_upper`; `lower` and `upper` add sampling error, and `holds` says that they
        exclude zero. With `cf_y` and `cf_d` both at `robustness` the bound reaches zero, and at
        `robustness_interval` its interval does.
    """
    require_choice(target, effects.targets(analysis), "target")
    treatments = Treatments.of(analysis.schema)
    actions, index = treatments.listed(doses, with_control=False)

    def bounded() -> list[tuple[Contrast, Any]]:
        nuisance, baseline = (
            analysis.comparable(analysis.rows(data)),
            treatments.read(None, "control"),
        )
        contrasts = [
            Contrast.constant(name, nuisance, action, baseline, target)
            for name, action in zip(index, actions, strict=True)
        ]
        return [(contrast, contrast.mean()) for contrast in contrasts]

    key = (target, *index)
    return checks.sensitivity_table(analysis, data, benchmark, (cf_y, cf_d), prob, key, bounded)


def to_arviz(
    analysis: Analysis,
    data: Any = None,
    *,
    program: int | None = None,
    row_effects: bool = False,
    draws: int = 1_000,
    max_rows: int = 2_000,
) -> "DataTree":
    """One program's posterior, prior, predictive draws and log likelihood, for ArviZ.

    The posterior also holds bootstrap draws of `average_effect`, draws of `ensemble_effect`, which
    is the mean of `effect` over the rows, and the program's own `program_effect`. A Laplace fit has
    one chain and the attribute `pareto_k`; NUTS has its chains and `sample_stats`.

    Args:
        data: Logged rows for the groups with a value per row; by default the fitted ones. A
            loaded model leaves those groups out unless it is given `data`.
        program: Which row of `programs_`, for `arviz.compare`; by default `program_`.
        row_effects: Also draw each row's `effect` from the ensemble.
        draws: How many draws of a Laplace fit.
        max_rows: A larger table is sampled down to this many rows, the same for each program.
    """
    mixture, schema, seed = effects.mixture_of(analysis), analysis.schema, analysis.fitted.seed
    arviz_export.check_size(draws, max_rows)
    fit, check = mixture.best, {}
    if program is not None:
        require_choice(program, range(len(mixture.members)), "program")
        likelihood = _likelihood(analysis)
        fit = member_fit(mixture, int(program), likelihood)
        check = {"pareto_k": arviz_export.laplace_k(fit, likelihood)}
    elif mixture.chains is None:
        check = {"pareto_k": _laplace_k(analysis)}
    sampled = arviz_export.ProgramDraws.of(mixture, fit, schema.names, draws, seed)
    average = averages.average_effect_estimates(analysis, data)
    sampled.export.add_estimates("average_effect", average, "treatment")
    if data is not None or analysis.training is not None or row_effects:
        rows, treatments = analysis.rows(data), Treatments.of(schema)
        chosen = rows.source[:max_rows].argsort()  # a random sample, in the table's order
        models, place = analysis.fitted.models, torch.from_numpy(chosen)
        # With new rows, and with the fitted ones too, `effect` reads the main fit's propensity.
        featured = models.logging.with_features(rows.log[place])
        log = effects.training_log(analysis)[place] if data is None else models.modelled(featured)
        actions, index = treatments.listed(None, with_control=False)
        baseline, labels = treatments.read(None, "control"), _unit_labels(rows, None)
        if not effects.is_weak(analysis):
            own, fresh = (
                [models.sides(part, a, baseline) for a in actions] for part in (log, featured)
            )
            weight = featured.weight * _counted(models, featured)
            named = labels[rows.source[chosen]] if row_effects else None
            sampled.add_effects(own, weight, index)
            sampled.add_ensemble(fresh, weight, index, named)
        sampled.add_rows(log, _unit_labels(rows, schema.roles.cluster)[rows.source[chosen]])
    return sampled.export.tree(inference="laplace" if check else "nuts", **check)


def _counted(models: Models, log: Log) -> torch.Tensor | float:
    """How much each row counts in an average effect: under an instrument, as it may comply."""
    if not isinstance(models, ComplierModels):
        return 1.0
    return models.compliance(models.logging.with_features(log)).abs()


def _unit_labels(rows: Rows, cluster: Hashable | None) -> pd.Index:
    """Each table row's cluster, or else its own label or, if that is not unique, its position."""
    if cluster is not None:
        return pd.Index(rows.column(cluster))
    is_usable = rows.index.is_unique and rows.index.nlevels == 1
    return rows.index if is_usable else pd.RangeIndex(len(rows.index))


def _likelihood(analysis: Analysis) -> Likelihood:
    log = effects.training_log(analysis)
    return Likelihood.of(log, log.y[:, 0], effects.mixture_of(analysis).family)


def _laplace_k(analysis: Analysis) -> float:
    def compute() -> float:
        mixture = effects.mixture_of(analysis)
        if mixture.chains is not None:
            return np.nan
        return arviz_export.laplace_k(mixture.best, _likelihood(analysis))

    return analysis.summary(None, ("laplace_k",), compute)


def _model_means(analysis: Analysis, data: Any = None) -> np.ndarray:
    """The mean of `effect` over the rows that each `average_effect` is for."""

    def compute() -> np.ndarray:
        models, treatments = analysis.fitted.models, Treatments.of(analysis.schema)
        log, baseline = analysis.rows(data).log[:MEAN_ROWS], treatments.read(None, "control")
        weight = log.weight * models.logging.had_a_chance(log) * _counted(models, log)
        actions = treatments.listed(None, with_control=False)[0]
        totals = [float(weight @ models.effect(log, action, baseline)[:, 0]) for action in actions]
        return np.array(totals) / float(weight.sum())

    try:
        return analysis.summary(data, ("model_means",), compute)
    except Unavailable:
        return np.array(np.nan)


def report(
    analysis: Analysis, data: Any = None, *, by: Any = None, prob: float = 0.95
) -> pages.Report:
    """The finding in sentences, then the evidence. It displays, and has `save(path)`.

    `by`, as for `average_effect`, adds the effect in each group and a test of their differences.
    """
    treatments, dose, groups = Treatments.of(analysis.schema), None, None
    table, roles = averages.average_effect(analysis, data, prob=prob), analysis.schema.roles
    if analysis.schema.actions.doses is not None:
        dose = averages.average_outcome(analysis, data, prob=prob), _slope(analysis, data, prob)
    if by is not None:
        # One dose is enough to compare groups by: the one whose effect is clearest.
        doses = None if dose is None else [(table.estimate.abs() / table.sd).fillna(0).idxmax()]
        groups = (
            averages.average_effect(analysis, data, by=by, doses=doses, prob=prob),
            averages.group_differences(analysis, data, by=by, doses=doses, prob=prob),
        )
    found = Effects(
        table,
        treatments.control,
        explanations.leading(analysis, data, prob),
        effects.program(analysis),
        dose,
        groups,
        roles.measured,
        survival.survival_curves(analysis, data, prob=prob) if roles.follow_ups else None,
    )
    return effect_report(
        found,
        _laplace_k(analysis),
        _model_means(analysis, data),
        checks.gather(analysis, data, prob, (heterogeneity, sensitivity), _choices(analysis)),
    )


def _slope(analysis: Analysis, data: Any, prob: float) -> pd.DataFrame | None:
    try:
        return averages.average_slope(analysis, data, prob=prob)
    except Unavailable:  # format 1 stored none
        return None


def _choices(analysis: Analysis) -> dict[str, object]:
    mixture, control = effects.mixture_of(analysis), label(Treatments.of(analysis.schema).control)
    return checks.choices(analysis) | {
        "Treatment type": f"{effects.treatment_type(analysis)}, against {control}",
        "Outcome": f"{analysis.schema.roles.outcomes[0]}: {mixture.family.name} family",
        "Inference": "Laplace" if mixture.chains is None else "NUTS",
        "Programs averaged": len(mixture.members),
    }


def card(analysis: Analysis, title: str) -> str:
    program, lead = str(effects.program(analysis)), explanations.leading(analysis)
    code, folded = "\n\n".join(map(str, lead)), {"The best single program": program}
    return pages.card(title, _choices(analysis), analysis.fitted.notes, code, folded)


def store_summaries(analysis: Analysis) -> None:
    # Each one would be another pass over a Dask frame.
    targets = effects.targets(analysis)[: 1 if out_of_core.is_in_blocks(analysis, None) else None]
    by_target = [partial(averages.average_effect, target=target) for target in targets]
    own = averages.average_outcome, _laplace_k, heterogeneity, sensitivity, explanations.leading
    slope = [averages.average_slope] if analysis.schema.actions.doses else []
    curves = [survival.survival_curves] if analysis.schema.roles.follow_ups else []
    checks.store_summaries(analysis, *by_target, *slope, *curves, *own, _model_means)
