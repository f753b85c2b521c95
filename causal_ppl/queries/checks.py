"""The diagnostics that both estimators offer, on the contrasts that each one supplies."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.diagnostics import assignment, heterogeneity, sensitivity
from causal_ppl.diagnostics.contrasts import Contrast, Unavailable, by_group
from causal_ppl.diagnostics.own_effects import refuse_own_effects
from causal_ppl.frames.groups import read_groups
from causal_ppl.frames.log import Log
from causal_ppl.frames.rows import Rows, UsableRows
from causal_ppl.frames.table import as_names, as_table, listing
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.queries.analysis import Analysis
from causal_ppl.reporting.report import Checks

Check = Callable[..., pd.DataFrame]


def notes(analysis: Analysis) -> tuple[str, ...]:
    """What the fit warned of, left out or had to limit, in sentences."""
    return analysis.fitted.notes


def n_rows(analysis: Analysis) -> int:
    """How many rows the fit used."""
    return analysis.fitted.row_count


def encode(analysis: Analysis, data: Any = None) -> Log:
    """Logged rows as the tensors that `model_` takes, in order; by default the fitted ones."""
    table = analysis.trained.rows.table if data is None else as_table(data)
    log = analysis.schema.encode(UsableRows.of(table, analysis.schema.roles).frame)
    models = analysis.fitted.models
    return models.modelled(models.logging.with_features(log.to(analysis.device)))


def overlap(analysis: Analysis, data: Any = None) -> pd.DataFrame:
    """Whether every kind of subject was logged with every action.

    Returns:
        A row per (`column`, `action`): each arm, each candidate and each bin of doses. `n`
        rows got it, and count as `ess` after weighting; `min_propensity` is their smallest
        chance of it, `clipped` how many weights were capped, and `pareto_k` the weights' tail.
        `unsupported` is the share of all subjects who almost never get it. `flagged` is true
        if that is over 2%, or if weighting leaves under a fifth of the rows.
    """
    return _of_assignment(analysis, data, "overlap", assignment.overlap)


def balance(analysis: Analysis, data: Any = None) -> pd.DataFrame:
    """How strongly each covariate goes with the action, before and after weighting.

    Returns:
        A row per (`treatment`, `covariate`). The `measure` is a standardised mean difference
        from the control for an arm, and a correlation for a dose or a candidate's feature. The
        levels of a long category, a code or a date have one row, with a correlation ratio.
        `flagged` is true where `after` is over 0.1 in size, and more than chance (`sd`) gives.
    """
    return _of_assignment(analysis, data, "balance", assignment.balance)


def propensity_histogram(analysis: Analysis, data: Any = None) -> pd.DataFrame | None:
    if analysis.schema.actions.arms is None:
        return None
    return _of_assignment(analysis, data, "propensity_histogram", assignment.propensity_histogram)


def _of_assignment(
    analysis: Analysis, data: Any, name: str, tabulate: Callable[[Nuisance, Any], pd.DataFrame]
) -> pd.DataFrame:
    def compute() -> pd.DataFrame:
        return tabulate(analysis.nuisance(analysis.rows(data)), analysis.schema)

    return analysis.summary(data, (name,), compute)


def _positions(analysis: Analysis, names: Sequence[Hashable], argument: str) -> tuple[int, ...]:
    """The encoded columns of some covariates."""
    covariates = analysis.schema.covariates
    if not names or any(name not in covariates.sources for name in names):
        raise ValueError(
            f"`{argument}` takes covariates of the model, not [{listing(names)}]. Use some of "
            f"{listing(covariates.sources, 30)}."
        )
    return covariates.positions(names)


def _with_levels(analysis: Analysis, names: Sequence[Hashable]) -> tuple[int, ...]:
    """The encoded columns of some benchmarks, then their groupings, numbered on from those."""
    schema = analysis.schema
    levels = enumerate(schema.groupings, len(schema.covariates.features))
    own = (place for place, grouping in levels if grouping.source in names)
    return (*_positions(analysis, names, "benchmark"), *own)


def heterogeneity_table(
    analysis: Analysis,
    data: Any,
    covariates: Any,
    prob: float,
    key: tuple,
    contrasts: Callable[[], Iterable[list[Contrast]]],
    whole: Callable[[], list[Contrast]] = list,
) -> pd.DataFrame:
    """`contrasts` are on held-out rows, and those of the `whole` are cross-fitted."""
    names = as_names(covariates, "covariates")
    columns = None if covariates is None else _positions(analysis, names, "covariates")

    def compute() -> Estimates:
        if (count := len(analysis.rows(data).log)) < heterogeneity.MIN_ROWS:
            raise Unavailable(
                f"A test of heterogeneity needs {heterogeneity.MIN_ROWS} rows, and has {count}."
            )
        features, named = analysis.schema.covariates.features, () if columns is None else whole()
        return heterogeneity.heterogeneity(contrasts(), features, columns, named)

    estimates = analysis.summary(data, ("heterogeneity", columns, *key), compute)
    return heterogeneity.by_check(estimates.table(prob))


def sensitivity_table(
    analysis: Analysis,
    data: Any,
    benchmark: Any,
    strengths: tuple[float, float],
    prob: float,
    key: tuple | None,
    effects: Callable[[], list[tuple[Contrast, Estimate]]],
) -> pd.DataFrame:
    sensitivity.check_strengths(cf_y=strengths[0], cf_d=strengths[1])
    named = None
    if benchmark is not None:
        listed = benchmark if isinstance(benchmark, list) else as_names(benchmark, "benchmark")
        groups = [as_names(group, "benchmark") for group in listed]
        named = {" + ".join(map(str, g)): _with_levels(analysis, g) for g in groups}

    def compute() -> tuple[pd.DataFrame, pd.DataFrame]:
        return sensitivity.elements(effects(), analysis.schema.covariates, named)

    columns = None if named is None else tuple(named.values())
    key = None if key is None else ("sensitivity", columns, *key)
    elements = analysis.summary(data, key, compute)
    return sensitivity.bounds_table(*elements, *strengths, prob)


def effects_by(
    analysis: Analysis, rows: Rows, contrasts: list[Contrast], by: Any
) -> tuple[Estimates, np.ndarray | None]:
    """Effects by group and, if the groups are cut from a number, their medians."""
    if by is None:
        covariates, predicted = analysis.schema.covariates, contrasts[0].predicted
        own = [f.source for encoder in covariates.encoders for f in encoder.features]
        x = rows.log.x[:, : len(own)].double()
        relevance = ((predicted - predicted.mean()) @ x).abs() / x.std(0).clamp(min=1e-6)
        by = own[int(relevance.argmax())] if own else covariates.sources[0]
    codes, labels = read_groups(rows, by, analysis.schema.roles)
    column = None if isinstance(by, pd.Series | list) else rows.column(by).iloc[rows.source]
    at = None
    if column is not None and column.dtype.kind in "iuf" and column.nunique() > 2:
        at = column.groupby(codes).median().to_numpy(float, na_value=np.nan)
    groups = torch.from_numpy(codes).to(analysis.device)
    pairs = [contrast.actions for contrast in contrasts if contrast.actions]
    refuse_own_effects(groups, analysis.fitted.models, contrasts[0].nuisance, pairs)
    return by_group(contrasts, groups, labels), at


def gather(
    analysis: Analysis,
    data: Any,
    prob: float,
    tests: tuple[Check, Check],
    choices: dict[str, object],
) -> Checks:
    """The diagnostics of a report. `tests` are an estimator's heterogeneity and sensitivity."""

    def attempt(check: Check) -> pd.DataFrame | Unavailable:
        try:
            return check(analysis, data, prob=prob)
        except Unavailable as reason:
            return reason

    roles = analysis.schema.roles
    parts = [
        (roles.treatment, roles.propensity),
        (roles.candidate, roles.candidate_propensity),
        (roles.dose, roles.dose_propensity),
    ]
    return Checks(
        overlap(analysis, data),
        propensity_histogram(analysis, data),
        balance(analysis, data),
        attempt(tests[0]),
        attempt(tests[1]),
        all(known is not None for column, known in parts if column is not None),
        analysis.fitted.notes,
        choices,
        prob,
        roles,
    )


def store_summaries(analysis: Analysis, *own: Callable[[Any], Any]) -> None:
    """Compute the results that a loaded model should still give."""
    for summary in (*own, overlap, propensity_histogram, balance):
        with suppress(Unavailable):
            summary(analysis)


def choices(analysis: Analysis) -> dict[str, object]:
    """What the fit used and chose, for a reader."""
    roles, actions = analysis.schema.roles, analysis.schema.actions
    found = {
        "Rows": f"{n_rows(analysis):,}",
        "Covariates": listing(roles.covariates, 20),
        "Weights": roles.weights,
        "Clusters": roles.cluster,
    }
    if arms := actions.arms:
        found["Arms"] = f"{arms.source}: {listing(arms.labels, 20)}; the first is the control"
        found["Propensity"] = "learned" if roles.propensity is None else "given"
    if roles.take_up:
        found["Instrument"] = found.pop("Arms")
    for own in roles.follow_ups:
        found[f"Follow-up of {own.outcome}"] = f"events in {own.event}; horizon {own.horizon:g}"
    if roles.missing_at_random:
        found["Missing outcomes"] = "stated to be missing at random"
    if doses := actions.doses:
        kind = f"{len(doses.values)} levels" if doses.discrete else "continuous"
        found["Dose"] = f"{doses.feature.source}: {kind}"
    return {name: value for name, value in found.items() if value is not None}
