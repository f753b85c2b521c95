"""What the result tables say, in sentences."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import pandas as pd
from scipy import special

from causal_ppl.diagnostics.assignment import MAX_UNSUPPORTED
from causal_ppl.inference.assignment.overlap import POOR_OVERLAP
from causal_ppl.inference.estimation.estimates import FEW_DF

FRAGILE = 0.03  # a robustness value below this is small, whatever the benchmarks say
UNRELIABLE_K = 0.7
MOST_LISTED = 4


def figure(value: float) -> str:
    """Three significant digits, and no exponent for large numbers."""
    if math.isnan(value):
        return "–"
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value + 0.0:.3g}"


def percent(share: float) -> str:
    """Whole percents, unless rounding would pass some for none, or most for all."""
    text = f"{share:.0%}"
    if text == "0%" and share > 0:
        return "under 1%"
    return "over 99%" if text == "100%" and share < 1 - 1e-9 else text


def label(value: Any) -> str:
    """A label as text; doses are rounded."""
    return f"{float(f'{value:.4g}'):.12g}" if isinstance(value, float) else str(value)


def group_labels(index: pd.Index) -> list[str]:
    """One for each row, with the labels of several columns joined."""
    return [", ".join(map(label, key)) if index.nlevels > 1 else label(key) for key in index]


def listed(values: Iterable[Any], between: str = ", ") -> str:
    names = [*dict.fromkeys(map(label, values))]
    more = f" and {len(names) - MOST_LISTED} more" if len(names) > MOST_LISTED else ""
    return between.join(names[:MOST_LISTED]) + more


def interval_of(row: Any, prob: float) -> str:
    if not math.isfinite(row.sd) or row.upper - row.lower == math.inf:
        return "the log supports no interval"
    df = getattr(row, "df", math.inf)
    few = f", on {df:.0f} degrees of freedom" if df < FEW_DF else ""
    return f"{100 * prob:g}% interval {figure(row.lower)} to {figure(row.upper)}{few}"


def direction_of(row: Any) -> int:
    return int(row.lower > 0) - int(row.upper < 0)


def average_effects(
    table: pd.DataFrame, outcome: Hashable, control: Any, prob: float
) -> Iterator[str]:
    """For each arm. Among many doses or arms, for the clearest contrasts."""
    count = len(table)
    chosen = f", picked as one of the clearest of {count}" * (count > MOST_LISTED)
    if chosen:
        size = (table.estimate / table.sd).abs().fillna(0)
        table = table[((table.lower > 0) | (table.upper < 0)) & (size.rank(ascending=False) < 3)]
        if table.empty:
            yield (
                f"No single one of {count} contrasts with {table.index.name} = {label(control)} is "
                "significantly different from zero."
            )
    for row in table.itertuples():
        change = f"Setting {table.index.name} to {label(row.Index)} instead of {label(control)}"
        size, interval = figure(row.estimate), interval_of(row, prob) + chosen
        yield {
            1: f"{change} raises {outcome} by {size} on average ({interval}).",
            -1: f"{change} lowers {outcome}: the average effect is {size} ({interval}).",
            0: f"{change} has no clear effect on {outcome}: {size} on average ({interval}).",
        }[direction_of(row)]


def compliers(row: pd.Series) -> str:
    return (
        f"Compliers, whose treatment follows the instrument, are {percent(max(row.compliers, 0))} "
        f"of subjects (standard error {100 * row.compliers_sd:.2g} points)."
    )


def trend(slope: pd.DataFrame, outcome: Hashable, prob: float) -> str:
    row = next(slope.itertuples())
    size, interval = figure(row.estimate), interval_of(row, prob)
    return {
        1: f"Each further unit of {row.Index} raises {outcome} by {size} on average ({interval}).",
        -1: f"More {row.Index} lowers {outcome}: the average slope is {size} a unit ({interval}).",
        0: f"{outcome} has no clear trend in {row.Index}: {size} a unit ({interval}).",
    }[direction_of(row)]


def group_differences(table: pd.DataFrame, differences: pd.DataFrame, prob: float) -> str:
    by, place = listed(table.index.names[1:], " and "), differences.p_value.argmin()
    test, row = _p_text(differences.p_value.iloc[place]), table.iloc[place]
    if not differences.p_value.iloc[place] < 1 - prob:
        return f"The effect is not significantly different between the groups of {by} ({test})."
    arm, *group = row.name
    names = table.index.names[1:]
    where = " and ".join(f"{name} is {label(own)}" for name, own in zip(names, group, strict=True))
    which = f" of {table.index.names[0]} = {label(arm)}" * (len(table.index.unique(0)) > 1)
    side = "higher" if differences.estimate.iloc[place] > 0 else "lower"
    return (
        f"The effect{which} differs by {by} ({test}). Where {where}, it is {side} than elsewhere: "
        f"{figure(row.estimate)} ({interval_of(row, prob)})."
    )


def _p_text(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"


def ranks_subjects(heterogeneity: pd.DataFrame) -> bool:
    """Whether the predictions differ by enough for a chart of held-out effects to show it."""
    tests = heterogeneity.loc["rate"]
    return bool(((tests.predicted > tests.sd / 2) | (tests.lower > 0)).any())


def disagreement(table: pd.DataFrame, model_means: Any) -> Iterator[str]:
    """Where the ensemble's mean effect lies further from the doubly robust one than chance puts it.

    Their errors are correlated, so the latter's sd bounds that of the gap.
    """
    table = table.assign(model=model_means)
    gaps = (table.model - table.estimate).abs() / table.sd
    if gaps.max() > -special.ndtri(0.025 / len(table)):
        row = table.iloc[gaps.argmax()]
        yield (
            f"The programs' mean effect of {table.index.name} = {label(row.name)} is "
            f"{figure(row.model)}, which disagrees with the doubly robust {figure(row.estimate)} "
            f"(sd {figure(row.sd)}) beyond chance. Trust the doubly robust average: single "
            "subjects' effects may be off by the difference."
        )


def variation(heterogeneity: pd.DataFrame, subject: str, prob: float) -> str:
    """Rests on the Qini test alone, corrected for the number of contrasts."""
    tests = heterogeneity.loc["rate"].xs("qini", level="term")
    p_value = (tests.p_value * len(tests)).clip(upper=1)
    found = p_value[(p_value < 1 - prob) & (tests.estimate > 0)]
    if not tests.sd.any():
        return (
            f"Nothing shows that {subject} varies between subjects: the model that was put to the "
            "test predicts the same for all. More rows might find differences."
        )
    if found.empty:
        shown = p_value.where(tests.estimate > 0).min()
        test = "" if math.isnan(shown) else f" (p = {shown:.2g})"
        return (
            f"Held-out rows do not show that {subject} varies between subjects as predicted{test}. "
            "More rows might find differences."
        )
    which = f" for {listed(found.index)}" * (len(tests) > 1)
    test = _p_text(found.min())
    return (
        f"{subject.capitalize()} varies between subjects{which}: on held-out rows, it is larger "
        f"where it was predicted to be ({test})."
    )


def poor_overlap(overlap: pd.DataFrame) -> Iterator[str]:
    flagged = overlap[overlap.flagged]
    if flagged.empty:
        return
    actions = listed(f"{column} = {label(action)}" for column, action in flagged.index)
    causes = [f"as few as {flagged.ess.min():,.0f} effective rows stand for such an action"]
    if (unsupported := flagged.unsupported.max()) > MAX_UNSUPPORTED:
        causes.append(f"up to {percent(unsupported)} of subjects almost never get one")
    yield (
        f"{POOR_OVERLAP} for {actions}: {', and '.join(causes)}. Results there lean on the outcome "
        "model."
    )


def imbalance(balance: pd.DataFrame) -> Iterator[str]:
    flagged = balance[balance.flagged].after.abs().sort_values(ascending=False)
    if len(flagged):
        names = listed(flagged.index.get_level_values("covariate"))
        yield (
            f"Weighting leaves {names} out of balance (by up to {flagged.iloc[0]:.2f}), so the "
            "outcome model has to adjust for the rest."
        )


def confounding(sensitivity: pd.DataFrame) -> tuple[bool, str]:
    """Whether the weakest clear effect is fragile, and what it would take to undo it."""
    clear = sensitivity[sensitivity.robustness_interval > 0]
    if clear.empty:
        return False, "No effect is clear of zero even without a hidden confounder."
    rows = clear[clear.robustness_interval == clear.robustness_interval.min()].droplevel(0)
    several = len(sensitivity.index.unique("treatment")) > 1
    text = (
        f"A hidden confounder that explained {rows.robustness.iloc[0]:.1%} of what is left "
        "unexplained in both the outcome and the treatment could erase the "
        f"{'weakest clear ' * several}effect, and one of {rows.robustness_interval.iloc[0]:.1%} "
        "could make it unclear."
    )
    likes = rows.drop(["none", "given"]).rename(lambda name: name.removeprefix("like "))
    if not likes.holds.all():
        text += f" One as strong as {listed(likes.index[~likes.holds], ' or ')} could do that."
    elif len(likes):
        text += f" One as strong as {listed(likes.index, ' or ')} could not."
    return not likes.holds.all() or rows.robustness_interval.iloc[0] < FRAGILE, text


def rough_posterior(pareto_k: float) -> Iterator[str]:
    if pareto_k > UNRELIABLE_K:
        yield (
            f"The Laplace fit of the best program is rough (Pareto k = {pareto_k:.2f}), so the "
            "intervals of single subjects' effects may be off. The average effects do not depend "
            "on it."
        )
