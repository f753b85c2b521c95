"""A short formula for the effect that a fitted NESTER predicts."""

from collections.abc import Hashable
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.diagnostics.contrasts import Unavailable
from causal_ppl.frames.log import Log
from causal_ppl.frames.ordering import lottery
from causal_ppl.frames.shapes import Shape, read_columns
from causal_ppl.frames.table import as_frame, require_columns
from causal_ppl.frames.treatments import Action, Treatments
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.projection import Summary, hat_matrix, uncertainty
from causal_ppl.inference.ensemble.surrogate import Surrogate
from causal_ppl.inference.estimation.estimates import check_prob
from causal_ppl.queries import effects
from causal_ppl.queries.analysis import Analysis
from causal_ppl.reporting.explanation import Explanation, design, is_readable
from causal_ppl.reporting.findings import MOST_LISTED, label

PARTS, MOST_PARTS = 8, 30
FITTED_ROWS = 20_000
EXTREME_ROWS, OTHER_ROWS = 1_000, 5_000  # for the search
CLEAR, STABLE = 2.0, 0.9  # standard deviations from zero; the weight of the programs that agree

type Parts = tuple[tuple[Shape, ...], ...]


def explain(
    analysis: Analysis,
    max_parts: int = PARTS,
    *,
    data: Any = None,
    treatment: Any = None,
    baseline: Any = None,
    prob: float = 0.95,
) -> Explanation:
    """A short formula for `effect`, on the outcome's own scale.

    It prints, and has `table`, `fidelity`, `predict(data)` and `to_sql(table)`. It is one constant
    unless the ensemble is clear that effects differ.

    Args:
        max_parts: The most parts, with the constant.
        data: The subjects to describe; by default the fitted ones. Only covariates are read.
        treatment: An arm, needed if there are several; or a dose, by default the upper quartile.
        baseline: By default the control or, for doses without one, their lower quartile.
        prob: The intervals' mass.
    """
    if not isinstance(max_parts, Integral) or not 1 <= max_parts <= MOST_PARTS:
        raise ValueError(f"`max_parts` must be from 1 to {MOST_PARTS}, not {max_parts!r}.")
    check_prob(prob)
    pairs = effects.pairs(analysis, treatment, baseline)
    if len(pairs) > 1:
        Treatments.of(analysis.schema).read(treatment, "treatment")
    return _explained(analysis, int(max_parts), data, *next(iter(pairs.items())), prob)


def leading(analysis: Analysis, data: Any = None, prob: float = 0.95) -> list[Explanation]:
    """Those of the first few arms, or of the dose; none if a loaded model has none stored."""
    pairs = [*effects.pairs(analysis, None, None).items()][:MOST_LISTED]
    try:
        return [_explained(analysis, PARTS, data, *pair, prob) for pair in pairs]
    except Unavailable:
        return []


def _explained(
    analysis: Analysis, most: int, data: Any, name: Hashable, pair: tuple[Action, ...], prob: float
) -> Explanation:
    def compute() -> Summary:
        return _summary(analysis, most, pair, *_subjects(analysis, data))

    if effects.is_weak(analysis):
        raise Unavailable("The instrument is too weak to show whom the treatment affects.")
    treatments = Treatments.of(analysis.schema)
    is_plain = treatments.two_arms and pair == ((1, 0.0), (0, 0.0))
    against = "" if " vs " in str(name) else f" vs {label(treatments.control)}"
    cause = treatments.name if is_plain else f"{treatments.name} {label(name)}{against}"
    title = f"effect of {cause} on {analysis.schema.roles.measured}"
    return Explanation(title, analysis.summary(data, ("explain", most, *pair), compute), prob)


def _subjects(analysis: Analysis, data: Any) -> tuple[pd.DataFrame, np.ndarray]:
    """A sample in random order, and its weights."""
    sources = analysis.schema.covariates.sources
    if data is None:
        rows = analysis.trained.rows
        frame = as_frame(rows.table, sources).iloc[rows.source[:FITTED_ROWS]]
        return frame, rows.log.weight[:FITTED_ROWS].cpu().numpy()
    frame = as_frame(data, sources)
    require_columns(frame, sources)
    if not len(frame):
        raise ValueError("`data` has no rows to describe.")
    profile = pd.util.hash_pandas_object(frame[sources], index=False).to_numpy()
    frame = frame.iloc[lottery(profile, profile)[:FITTED_ROWS]]
    return frame, np.ones(len(frame))


def _summary(
    analysis: Analysis, most: int, pair: tuple[Action, ...], frame: pd.DataFrame, weight: np.ndarray
) -> Summary:
    mixture, subjects = effects.mixture_of(analysis), effects.subjects(analysis, frame)[0]
    sides = analysis.fitted.models.sides(subjects, *pair)
    effect, weight = mixture.moments(*sides)[0].cpu().numpy(), weight / weight.sum()
    variance = weight @ (effect - weight @ effect) ** 2
    is_flat = variance <= 1e-12 * (weight @ effect**2)
    parts: Parts = ((),)
    if not is_flat and most > 1:
        few, stands_for = _searched(np.abs(effect - weight @ effect))
        columns = read_columns(frame.iloc[few], analysis.schema.covariates, effect[few])
        if columns:
            surrogate = Surrogate(columns, effect[few], weight[few] * stands_for, is_readable)
            parts = ((), *map(tuple, surrogate.search(most - 1)))
    table = design(parts, frame)
    if parts[1:] and not _is_clear(mixture, sides, table, effect, weight):
        parts, table = parts[:1], table[:, :1]
    hat = hat_matrix(table, weight)
    left = weight @ (effect - table @ (hat @ effect)) ** 2
    fidelity = float(1 - left / variance if parts[1:] else is_flat)
    sd, stability = uncertainty(mixture, sides, hat)
    return Summary(parts, hat @ effect, sd, stability, fidelity, float(variance**0.5))


def _searched(distance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The furthest rows, which may hold most of the variance, and some others for the rest."""
    extreme, others = np.split(np.argsort(-distance, kind="stable"), [EXTREME_ROWS])
    some = np.sort(others)[:OTHER_ROWS]
    stands_for = np.repeat([1, len(others) / max(len(some), 1)], [len(extreme), len(some)])
    return np.concatenate([extreme, some]), stands_for


def _is_clear(
    mixture: Mixture, sides: list[Log], table: np.ndarray, effect: np.ndarray, weight: np.ndarray
) -> bool:
    """Whether the effect's slope on the whole formula, or on its leading part, is clear of zero.

    Refits that all find it, but differ on its size, are evidence enough.
    """
    whole = table @ (hat_matrix(table, weight) @ effect)
    lines = (np.column_stack([table[:, 0], own]) for own in (whole, table[:, 1]))
    hat = np.stack([hat_matrix(line, weight)[1] for line in lines])
    sd, stability = uncertainty(mixture, sides, hat)
    is_stable = bool(mixture.refits) and stability.max() >= STABLE
    return bool(is_stable or (np.abs(hat @ effect) > CLEAR * sd).any())
