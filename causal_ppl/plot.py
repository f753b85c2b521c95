"""Plots of a fitted estimator. Each draws on `ax`, or on new axes, and returns those axes.

`data` means what it means on the estimators: by default, the fitted rows.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import numpy as np

from causal_ppl.base import Estimator
from causal_ppl.ctpm import CTPM
from causal_ppl.frames.table import as_table, require_choice
from causal_ppl.nester import NESTER
from causal_ppl.queries import checks, effect_checks, policy_checks, values
from causal_ppl.reporting import charts
from causal_ppl.reporting.formulas import Formula
from causal_ppl.reporting.program_tree import program_tree
from causal_ppl.runtime import default_modes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "atetp",
    "balance",
    "calibration",
    "cost_curve",
    "dose_response",
    "doses",
    "effects",
    "embeddings",
    "heterogeneity",
    "overlap",
    "policies",
    "program",
    "sensitivity",
    "survival",
]

EMBEDDED_ROWS = 2_000


def _axes(ax: "Axes | None", size: tuple[float, float] = (5.6, 3.6)) -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _require[T](model: T, kind: type) -> T:
    if not isinstance(model, kind):
        wanted = "NESTER or CTPM" if kind is Estimator else kind.__name__
        raise TypeError(f"This plot needs a fitted {wanted}, not a {type(model).__name__}.")
    return model


def _effect_name(model: Estimator) -> str:
    if isinstance(model, CTPM):
        return "gain in the objective"
    return f"effect on {model._analysis.schema.roles.measured}"


@default_modes()
def program(
    model: NESTER | CTPM, ax: "Axes | None" = None, *, outcome: Hashable | None = None
) -> "Axes":
    """The best program as a tree. For CTPM, that of one `outcome`; by default the first."""
    schema = _require(model, Estimator)._analysis.schema
    outcomes = schema.roles.outcomes[: 1 if schema.roles.take_up else None]
    outcome = outcomes[0] if outcome is None else outcome
    require_choice(outcome, outcomes, "outcome")
    root = program_tree(Formula.of(model._analysis.fitted.models, schema, outcomes.index(outcome)))
    return charts.tree(_axes(ax, charts.tree_size(root)), root)


@default_modes()
def effects(
    model: NESTER | CTPM,
    ax: "Axes | None" = None,
    *,
    by: Any = None,
    data: Any = None,
    prob: float = 0.95,
) -> "Axes":
    """Doubly robust effects by a covariate, with bands, beside the means of the predicted ones.

    `by` is a pre-treatment column, a Series or a list of them; by default, the covariate that the
    predicted effects follow most.
    """
    analysis = _require(model, Estimator)._analysis
    queries = policy_checks if isinstance(model, CTPM) else effect_checks
    rows, contrasts = queries.subject_contrasts(analysis, data)
    estimates, at = checks.effects_by(analysis, rows, contrasts, by)
    table = estimates.table(prob)
    return charts.effects(_axes(ax), table, at, _effect_name(model))


@default_modes()
def dose_response(
    model: NESTER | CTPM, ax: "Axes | None" = None, *, data: Any = None, prob: float = 0.95
) -> "Axes":
    """If all subjects got each dose: NESTER's mean outcome, or CTPM's mean gain."""
    if _require(model, Estimator)._analysis.schema.actions.doses is None:
        raise ValueError("This model has no dose. For arms, see average_outcome() or evaluate().")
    if isinstance(model, CTPM):
        table, name = (
            policy_checks.dose_gains(model._analysis, data).table(prob),
            _effect_name(model),
        )
    else:
        table, name = (
            model.average_outcome(data, prob=prob),
            f"mean {model._analysis.schema.roles.measured}",
        )
    return charts.dose_response(_axes(ax), table, name)


@default_modes()
def overlap(model: NESTER | CTPM, ax: "Axes | None" = None, *, data: Any = None) -> "Axes":
    """Each arm's chances of being treated or, with no arms, the effective rows of each action."""
    histogram = checks.propensity_histogram(_require(model, Estimator)._analysis, data)
    if histogram is not None:
        return charts.propensities(_axes(ax), histogram)
    table = model.overlap(data)
    return charts.effective_rows(_axes(ax), table)


def balance(model: NESTER | CTPM, ax: "Axes | None" = None, *, data: Any = None) -> "Axes":
    """The least balanced covariates, before and after weighting."""
    table = _require(model, Estimator).balance(data)
    return charts.balance(_axes(ax), table)


def heterogeneity(model: NESTER | CTPM, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """The targeting curve that RATE sums up. `options` go to `model.heterogeneity`."""
    table = _require(model, Estimator).heterogeneity(**options)
    return charts.targeting(_axes(ax), table)


def calibration(model: NESTER | CTPM, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Held-out against predicted effects, by group. `options` go to `model.heterogeneity`."""
    table = _require(model, Estimator).heterogeneity(**options)
    return charts.calibration(_axes(ax), table)


def sensitivity(model: NESTER | CTPM, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Bounds under hidden confounders. `options` go to `model.sensitivity`."""
    table = _require(model, Estimator).sensitivity(**options)
    return charts.sensitivity(_axes(ax), table, _effect_name(model))


def survival(model: NESTER, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """The adjusted survival curve of each arm or dose. `options` go to `survival_curves`."""
    table = _require(model, NESTER).survival_curves(**options)
    return charts.survival(_axes(ax), table)


def policies(model: CTPM, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """The objective under the learned and the simple policies. `options` go to `evaluate`."""
    table = _require(model, CTPM).evaluate(**options).xs("objective", level="quantity")
    return charts.forest(_axes(ax), table, "Value of each policy", "objective")


def atetp(model: CTPM, ax: "Axes | None" = None, *, data: Any = None, prob: float = 0.95) -> "Axes":
    """The objective per treated subject, as the treated share grows."""
    curves = _require(model, CTPM).curves(data, prob=prob)
    return charts.atetp(_axes(ax), curves)


def cost_curve(
    model: CTPM, ax: "Axes | None" = None, *, data: Any = None, prob: float = 0.95
) -> "Axes":
    """Reward against cost, as the treated share grows."""
    curves = _require(model, CTPM).curves(data, prob=prob)
    if curves.cost is None:
        raise ValueError("A cost curve needs a cost: add cp.Cost or a second outcome to the model.")
    return charts.cost_curve(_axes(ax), curves)


@default_modes()
def doses(
    model: CTPM,
    ax: "Axes | None" = None,
    *,
    data: Any = None,
    share: float | None = None,
    budget: Any = None,
) -> "Axes":
    """The doses that `recommend` gives, beside the logged ones."""
    table = policy_checks.dose_shares(_require(model, CTPM)._analysis, data, share, budget)
    return charts.doses(_axes(ax), table)


def embeddings(model: CTPM, ax: "Axes | None" = None, *, data: Any = None) -> "Axes":
    """Subjects and candidates in the policy's embedding, on its two main axes."""
    analysis = _require(model, CTPM)._analysis
    table = as_table(data) if data is not None else analysis.trained.rows.table
    places = np.arange(len(table)) if data is not None else analysis.trained.rows.source
    shown = table.take(places[:: max(1, -(-len(places) // EMBEDDED_ROWS))])
    embedded = model.embed(shown)
    score = model.recommend(shown, share=values.needed_share(analysis)).score
    return charts.embeddings(_axes(ax), embedded, score)
