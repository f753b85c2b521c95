"""Plots of a fitted estimator. Each draws on `ax`, or on new axes, and returns those axes.

`data` means what it means on the estimators: by default, the fitted rows.
"""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from causal_ppl.ctpm import CTPM
from causal_ppl.frames.table import as_frame, require_choice
from causal_ppl.nester import NESTER
from causal_ppl.queries.checks import Diagnosed
from causal_ppl.reporting import charts
from causal_ppl.reporting.formulas import Formula
from causal_ppl.reporting.program_tree import program_tree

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
]

T = TypeVar("T")
EMBEDDED_ROWS = 2_000


def _axes(ax: "Axes | None", size: tuple[float, float] = (5.6, 3.6)) -> "Axes":
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(figsize=size, layout="constrained")[1]


def _require(model: Any, kind: type[T]) -> T:
    if not isinstance(model, kind):
        wanted = "NESTER or CTPM" if kind is Diagnosed else kind.__name__
        raise TypeError(f"This plot needs a fitted {wanted}, not a {type(model).__name__}.")
    return model


def _effect_name(model: Diagnosed) -> str:
    if isinstance(model, CTPM):
        return "gain in the objective"
    return f"effect on {model._schema.roles.outcomes[0]}"


def program(
    model: NESTER | CTPM, ax: "Axes | None" = None, *, outcome: Hashable | None = None
) -> "Axes":
    """The best program as a tree. For CTPM, that of one `outcome`; by default the first."""
    schema = _require(model, Diagnosed)._schema
    outcomes = schema.roles.outcomes
    outcome = outcomes[0] if outcome is None else outcome
    require_choice(outcome, outcomes, "outcome")
    mixture = model._fitted.models.outcomes[outcomes.index(outcome)]
    root = program_tree(Formula(mixture, schema.names, str(outcome), False))
    return charts.tree(_axes(ax, charts.tree_size(root)), root)


def effects(
    model: NESTER | CTPM,
    ax: "Axes | None" = None,
    *,
    by: Any = None,
    data: Any = None,
    prob: float = 0.95,
) -> "Axes":
    """Doubly robust effects by a covariate, with bands, beside the predicted ones.

    `by` is a pre-treatment column or a Series; by default, the covariate that the predicted
    effects follow most.
    """
    draws, at = _require(model, Diagnosed)._effects_by(data, by)
    table = draws.table(prob)
    return charts.effects(_axes(ax), table, at, _effect_name(model))


def dose_response(
    model: NESTER | CTPM, ax: "Axes | None" = None, *, data: Any = None, prob: float = 0.95
) -> "Axes":
    """If all subjects got each dose: NESTER's mean outcome, or CTPM's mean gain."""
    if _require(model, Diagnosed)._schema.actions.doses is None:
        raise ValueError("This model has no dose. For arms, see average_outcome() or evaluate().")
    if isinstance(model, CTPM):
        table, name = model._dose_gains(data).table(prob), _effect_name(model)
    else:
        table, name = model.average_outcome(data, prob=prob), f"mean {model.outcome}"
    return charts.dose_response(_axes(ax), table, name)


def overlap(model: NESTER | CTPM, ax: "Axes | None" = None, *, data: Any = None) -> "Axes":
    """Each arm's chances of being treated or, with no arms, the effective rows of each action."""
    histogram = _require(model, Diagnosed)._propensity_histogram(data)
    if histogram is not None:
        return charts.propensities(_axes(ax), histogram)
    table = model.overlap(data)
    return charts.effective_rows(_axes(ax), table)


def balance(model: NESTER | CTPM, ax: "Axes | None" = None, *, data: Any = None) -> "Axes":
    """The least balanced covariates, before and after weighting."""
    table = _require(model, Diagnosed).balance(data)
    return charts.balance(_axes(ax), table)


def heterogeneity(model: NESTER | CTPM, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """The targeting curve that RATE sums up. `options` go to `model.heterogeneity`."""
    table = _require(model, Diagnosed).heterogeneity(**options)
    return charts.targeting(_axes(ax), table)


def calibration(model: NESTER | CTPM, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Held-out against predicted effects, by group. `options` go to `model.heterogeneity`."""
    table = _require(model, Diagnosed).heterogeneity(**options)
    return charts.calibration(_axes(ax), table)


def sensitivity(model: NESTER | CTPM, ax: "Axes | None" = None, **options: Any) -> "Axes":
    """Bounds under hidden confounders. `options` go to `model.sensitivity`."""
    table = _require(model, Diagnosed).sensitivity(**options)
    return charts.sensitivity(_axes(ax), table, _effect_name(model))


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


def doses(
    model: CTPM,
    ax: "Axes | None" = None,
    *,
    data: Any = None,
    share: float | None = None,
    budget: Any = None,
) -> "Axes":
    """The doses that `recommend` gives, beside the logged ones."""
    table = _require(model, CTPM)._dose_shares(data, share, budget)
    return charts.doses(_axes(ax), table)


def embeddings(model: CTPM, ax: "Axes | None" = None, *, data: Any = None) -> "Axes":
    """Subjects and candidates in the policy's embedding, on its two main axes."""
    rows = _require(model, CTPM)._rows(None) if data is None else None
    frame = as_frame(data) if rows is None else rows.frame[rows.keep]
    frame = frame.iloc[:: max(1, -(-len(frame) // EMBEDDED_ROWS))]
    embedded, score = model.embed(frame), model.recommend(frame, share=model._default_share).score
    return charts.embeddings(_axes(ax), embedded, score)
