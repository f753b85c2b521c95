"""Result tables drawn on matplotlib axes, for `causal_ppl.plot` and for the reports."""

import textwrap
from collections.abc import Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from causal_ppl.diagnostics.assignment import BINS, MAX_IMBALANCE
from causal_ppl.inference.policy.curves import Curves
from causal_ppl.reporting.findings import group_labels, label
from causal_ppl.reporting.program_tree import Branch
from causal_ppl.reporting.recommendations import Embeddings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

GREY = "0.55"
MOST_ROWS, MOST_NAMED = 20, 12
TREE_CHARACTERS, TREE_LINE_INCHES = 48, 0.21


def _finish(ax: "Axes", title: str, x: object = "", y: object = "") -> "Axes":
    from matplotlib.text import Text

    ax.set(xlabel=str(x), ylabel=str(y))
    ax.set_title(title, loc="left", fontsize="medium", fontweight="bold")
    ax.spines[["top", "right"]].set_visible(False)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(fontsize="small", framealpha=0.9)
    # Column names and labels may hold dollar signs.
    for text in ax.findobj(Text):
        text.set_parse_math(False)
    return ax


def _short(values: Iterable[Any]) -> list[str]:
    return [text if len(text) <= 40 else f"{text[:39]}…" for text in map(label, values)]


def _key(name: object) -> str:
    """A legend drops entries that start with an underscore."""
    text = _short([name])[0]
    return f" {text}" if text.startswith("_") else text


def _each(table: pd.DataFrame) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """A colour, a legend entry and the rows of each value of the first index level."""
    # pandas would take a level that is named 0 for the first.
    groups = table.rename_axis([None] * table.index.nlevels).groupby(level=0, sort=False)
    for place, (name, rows) in enumerate(groups):
        telling = groups.ngroups > 1 or " vs " in str(name)
        yield f"C{place}", _key(name) * telling, rows.droplevel(0)


def _finite(values: pd.Series) -> np.ndarray:
    return values.where(np.isfinite(values)).to_numpy(float)


def _unbounded(ax: "Axes", at: Any, table: pd.DataFrame, across: bool = False) -> None:
    """Dots from edge to edge, or an estimate with no interval would look exact."""
    for place in np.asarray(at)[~np.isfinite(table.sd.to_numpy())]:
        name = "" if "no interval" in ax.get_legend_handles_labels()[1] else "no interval"
        (ax.axhline if across else ax.axvline)(place, color=GREY, ls=":", lw=1, label=name)


def _bars(ax: "Axes", x: Any, table: pd.DataFrame, colour: str, name: str) -> None:
    ax.errorbar(x, table.estimate, _errors(table), fmt="o", color=colour, label=name)
    _unbounded(ax, x, table)


def _name_columns(ax: "Axes", names: pd.Index) -> None:
    step = -(-len(names) // 5)
    ax.set_xticks(range(0, len(names), step), _short(names[::step]))


def _band(ax: "Axes", x: Any, table: pd.DataFrame, colour: str = "C0", name: str = "") -> None:
    x = np.asarray(x, float)
    ax.fill_between(x, _finite(table.lower), _finite(table.upper), color=colour, alpha=0.18, lw=0)
    ax.plot(x, _finite(table.estimate), color=colour, label=name)
    _unbounded(ax, x, table)


def _errors(table: pd.DataFrame) -> np.ndarray:
    return np.abs([_finite(table.lower - table.estimate), _finite(table.upper - table.estimate)])


def _zero(ax: "Axes", vertical: bool = False) -> None:
    (ax.axvline if vertical else ax.axhline)(0, color=GREY, lw=0.8, zorder=0)


def _name_rows(ax: "Axes", names: Iterable[Any]) -> None:
    names = _short(names)
    ax.set_yticks(range(len(names)), names)
    ax.set_ylim(len(names) - 0.5, -0.5)


def forest(ax: "Axes", table: pd.DataFrame, title: str, x: object) -> "Axes":
    """An estimate and its interval on each line."""
    place = np.arange(len(table))
    ax.errorbar(table.estimate, place, xerr=_errors(table), fmt="o", color="C0")
    _unbounded(ax, place, table, across=True)
    _zero(ax, vertical=True)
    _name_rows(ax, table.index)
    ax.locator_params("x", nbins=4)
    return _finish(ax, title, x)


def effects(ax: "Axes", table: pd.DataFrame, at: np.ndarray | None, y: str) -> "Axes":
    """Effects by group: as bands if the groups lie `at` values of a number, or else as bars."""
    for place, (colour, name, rows) in enumerate(_each(table)):
        x = np.arange(len(rows)) + 0.1 * place if at is None else at
        if at is None:
            _bars(ax, x, rows, colour, name)
            names = _short(group_labels(rows.index))
            ax.set_xticks(range(len(rows)), names, rotation=45 * (len(rows) > 6))
            ax.margins(x=0.2)
        else:
            _band(ax, x, rows, colour, name)
        style = "x" if at is None else "x:"
        ax.plot(x, rows.predicted, style, color=colour, label="" if place else "predicted")
    _zero(ax)
    by = " and ".join(map(str, table.index.names[1:]))
    return _finish(ax, f"Effect by {by}", by, y)


def dose_response(ax: "Axes", table: pd.DataFrame, y: str) -> "Axes":
    _band(ax, table.index, table)
    ax.plot(table.index, table.estimate, ".", color="C0")
    return _finish(ax, "Dose response", table.index.name, y)


def survival(ax: "Axes", table: pd.DataFrame) -> "Axes":
    name, arms = table.index.names[0], table.index.get_level_values(0)
    for place, arm in enumerate(arms.unique()):
        rows = table[arms == arm].droplevel(0)
        _band(ax, rows.index, rows, f"C{place}", _key(f"{name} = {label(arm)}"))
    ax.set_xlim(left=0)
    return _finish(ax, "Adjusted survival", "time", "chance of no event yet")


def doses(ax: "Axes", table: pd.DataFrame) -> "Axes":
    place = np.arange(len(table))
    ax.bar(place - 0.2, table.logged, 0.4, color=GREY, label="logged")
    ax.bar(place + 0.2, table.recommended, 0.4, color="C0", label="recommended")
    _name_columns(ax, table.index)
    return _finish(ax, "Recommended and logged doses", table.index.name, "share of treated rows")


def atetp(ax: "Axes", curves: Curves) -> "Axes":
    rows = curves.table.xs("atetp", level="quantity")
    _band(ax, rows.index, rows, name="learned ranking")
    ax.axhline(rows.estimate.iloc[-1], color=GREY, ls="--", label="random ranking")
    return _finish(
        ax, "Gain per treated subject (ATETP)", "share treated", "objective per treated subject"
    )


def cost_curve(ax: "Axes", curves: Curves) -> "Axes":
    reward, cost = (curves.table.xs(q, level="quantity") for q in (curves.reward, curves.cost))
    from_zero = pd.concat([reward.iloc[:1].map(lambda _: 0.0), reward])
    _band(ax, [0.0, *cost.estimate], from_zero, name="learned ranking")
    ends = [0, cost.estimate.iloc[-1]], [0, reward.estimate.iloc[-1]]
    ax.plot(*ends, color=GREY, ls="--", label="random ranking")
    return _finish(ax, "Cost curve", *(f"{q} per subject" for q in (curves.cost, curves.reward)))


def embeddings(ax: "Axes", embedded: Embeddings, score: pd.Series) -> "Axes":
    """Both kinds of embedding on their first two principal axes."""
    sides = [side.to_numpy() for side in embedded if side is not None]
    centre = np.mean([side.mean(0) for side in sides], 0)
    moments = sum((side - centre).T @ (side - centre) / len(side) for side in sides)
    axes = np.linalg.eigh(moments)[1][:, :-3:-1]
    subjects, *candidates = ((side - centre) @ axes for side in sides)
    cloud = ax.scatter(subjects[:, 0], subjects[:, 1], c=score.to_numpy(), s=8, alpha=0.7, lw=0)
    ax.figure.colorbar(cloud, ax=ax, label="expected gain from treating")
    for points in candidates:
        few = len(points) <= MOST_NAMED
        ax.scatter(
            points[:, 0],
            points[:, 1],
            marker="^",
            s=30 if len(points) < 100 else 6,
            color="C3",
            label="candidates",
        )
        for name, point in zip(_short(embedded[1].index) * few, points, strict=False):  # type: ignore[union-attr]
            ax.annotate(name, point, (3, 3), textcoords="offset points", fontsize="x-small")
    return _finish(ax, "Embeddings", "first principal axis", "second principal axis")


def propensities(ax: "Axes", histogram: pd.DataFrame) -> "Axes":
    edges = np.linspace(0, 1, BINS + 1)
    for place, (arm, shares) in enumerate(histogram.items()):
        ax.stairs(shares, edges, fill=True, color=f"C{place}", alpha=0.2)
        name = _key(f"{histogram.columns.name} = {arm}")
        ax.stairs(shares, edges, color=f"C{place}", label=name)
    return _finish(ax, "Overlap", "chance of being treated", "share of the arm")


def effective_rows(ax: "Axes", overlap: pd.DataFrame) -> "Axes":
    """For the last part of the action, which is the dose if there is one."""
    column: Hashable = overlap.index[-1][0]
    rows = overlap[overlap.index.get_level_values(0) == column].droplevel(0).iloc[:50]
    place = np.arange(len(rows))
    ax.bar(place, rows.n, color="0.85", label="rows")
    for shown, colour, name in ((~rows.flagged, "C0", ""), (rows.flagged, "C3", ", poor overlap")):
        if shown.any():
            ax.bar(place, rows.ess.where(shown), color=colour, label=f"effective rows{name}")
    _name_columns(ax, rows.index)
    ax.set_ylim(0, 1.45 * rows.n.max())
    return _finish(ax, "Overlap", column, "rows")


def balance(ax: "Axes", table: pd.DataFrame) -> "Axes":
    """Each covariate's largest imbalance over the parts of the action."""
    sizes = table[["before", "after"]].abs().groupby(level="covariate", sort=False).max()
    sizes = sizes.loc[sizes.max(axis=1).nlargest(MOST_ROWS).index]
    place = np.arange(len(sizes))
    ax.hlines(place, sizes.before, sizes.after, color="0.85", zorder=1)
    ax.scatter(sizes.before, place, facecolors="white", edgecolors=GREY, label="as logged")
    ax.scatter(sizes.after, place, color="C0", label="weighted")
    ax.axvline(MAX_IMBALANCE, color=GREY, ls="--", lw=0.8)
    ax.set_xlim(left=-0.02 * ax.get_xlim()[1])
    _name_rows(ax, sizes.index)
    ax.tick_params("y", labelsize="small")
    return _finish(ax, "Covariate balance", f"absolute {' or '.join(table.measure.unique())}")


def targeting(ax: "Axes", heterogeneity: pd.DataFrame) -> "Axes":
    for colour, name, rows in _each(heterogeneity.loc["curve"]):
        _band(ax, rows.index, rows, colour, name)
    _zero(ax)
    if not heterogeneity.loc["curve"].sd.any():
        ax.text(0.5, 0.6, "the same is predicted for all", ha="center", transform=ax.transAxes)
    return _finish(ax, "Targeting curve", "top share, by prediction", "its effect less everyone's")


def calibration(ax: "Axes", heterogeneity: pd.DataFrame) -> "Axes":
    groups = heterogeneity.loc["calibration"]
    groups = groups[groups.index.get_level_values("term") != "slope"]
    for colour, name, rows in _each(groups):
        _bars(ax, rows.predicted, rows, colour, name)
    ax.locator_params("x", nbins=5)
    middle = groups.predicted.mean()
    ax.axline((middle, middle), slope=1, color=GREY, ls="--", lw=0.8, label="as predicted")
    return _finish(ax, "Calibration", "predicted effect", "effect on held-out rows")


def sensitivity(ax: "Axes", table: pd.DataFrame, x: str) -> "Axes":
    """Bounds as thick lines, inside their intervals."""
    several = len(table.index.unique("treatment")) > 1
    if several:
        table = table.groupby(level="treatment", sort=False).nth([1, 2]).iloc[:MOST_ROWS]
    place, colours = np.arange(len(table)), np.where(table.holds, "C0", "C3").tolist()
    ax.hlines(place, _finite(table.lower), _finite(table.upper), colours, lw=1)
    ax.hlines(place, table.bound_lower, table.bound_upper, colours, lw=6)
    _unbounded(ax, place, table, across=True)
    ax.scatter(table.estimate, place, color="black", s=12, zorder=3)
    _zero(ax, vertical=True)
    names = [
        f"{label(treatment)}: " * several + (f"cf_y {y:g}, cf_d {d:g}" if name == "given" else name)
        for (treatment, name), y, d in zip(table.index, table.cf_y, table.cf_d, strict=True)
    ]
    _name_rows(ax, names)
    return _finish(ax, "Bounds under a hidden confounder", x, "its strength")


def _wrapped(branch: Branch) -> list[str]:
    width = TREE_CHARACTERS // 3 if branch.children else TREE_CHARACTERS
    return textwrap.wrap(branch.label, width, max_lines=4, placeholder=" …") or [""]


def _lines(branch: Branch) -> float:
    return max(len(_wrapped(branch)) * 0.8 + 0.4, sum(map(_lines, branch.children)))


def _characters(branch: Branch) -> int:
    return max(map(len, _wrapped(branch))) + 5 + max(map(_characters, branch.children), default=0)


def tree_size(root: Branch) -> tuple[float, float]:
    """Inches that leave room for every label."""
    return 0.3 + 0.07 * _characters(root), 0.5 + TREE_LINE_INCHES * _lines(root)


def tree(ax: "Axes", root: Branch) -> "Axes":
    """From left to right, in units of characters and lines of text."""
    room = np.divide(ax.bbox.size, ax.figure.dpi) / np.array(tree_size(root))
    size = 8 * min(1.0, 1.25 * room.min())

    def draw(branch: Branch, left: float, top: float, colour: str) -> None:
        lines, middle = _wrapped(branch), top + _lines(branch) / 2
        box = {"boxstyle": "round,pad=0.25", "fc": colour, "ec": GREY, "lw": 0.6}
        ax.text(
            left, middle, "\n".join(lines), va="center", size=size, bbox=box, family="monospace"
        )
        start = left + max(map(len, lines)) + 5
        top = middle - sum(map(_lines, branch.children)) / 2
        for place, child in enumerate(branch.children):
            at = top + _lines(child) / 2
            ax.plot([left, start - 2, start - 2, start], [middle, middle, at, at], c=GREY, lw=0.8)
            draw(child, start, top, "#dbeafe" if branch is root and place else colour)
            top += _lines(child)

    draw(root, 0, 0, "#f4f4f5")
    ax.set(xlim=(-1, _characters(root) - 4), ylim=(_lines(root), 0))
    ax.set_axis_off()
    return _finish(ax, "The best program")
