"""Whether effects differ between subjects as predicted: RATE, calibration and a projection."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.diagnostics.contrasts import Contrast, Unavailable
from causal_ppl.frames.features import Feature
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.policy.curves import SHARES, top_share

MIN_ROWS = 100
GROUPS = 5
MOST_SLOPES, ROWS_PER_SLOPE = 20, 20

Row = tuple[str, object, Estimate, float]  # check, term, what was found, what was predicted
Check = Callable[[Contrast], Iterator[Row]]


def heterogeneity(
    splits: Iterable[Sequence[Contrast]],
    features: Sequence[Feature],
    columns: Sequence[int] | None,
    whole: Sequence[Contrast] = (),
) -> Estimates:
    """All checks of all contrasts, averaged over the splits. `columns` are those to project on.

    However splits depend on each other, the sd of a mean is at most the mean of the sds. So that is
    what it gets: the tests stay valid, and no longer turn on one split's luck. Columns that were
    named in advance need no splits, and are projected on the `whole` rows if those are given.
    """
    projection = partial(_projection, features=features, columns=columns)
    checks: list[Check] = [_rate, _calibration, *[projection] * (not whole)]
    tables = [_checked(contrasts, checks) for contrasts in splits]
    rows = pd.concat(tables).groupby(level=[0, 1, 2], sort=False)
    table = rows.mean().assign(df=rows.df.min())[2 * rows.size() >= len(tables)]
    if whole:
        table = pd.concat([table, _checked(whole, [projection])])
    estimate, sd, df, low, high, predicted = table.to_numpy().T.copy()
    found = Estimates(table.index, estimate, sd, df, (low, high))
    return replace(found, extra={"p_value": found.p_value, "predicted": predicted})


def _checked(contrasts: Sequence[Contrast], checks: Sequence[Check]) -> pd.DataFrame:
    keys, estimates, predicted = [], [], []
    for contrast in contrasts:
        if contrast.weight.count_nonzero() < 2 * GROUPS:
            raise Unavailable(
                "The log supports an action for too few of these rows. See overlap()."
            )
        for check, term, estimate, forecast in (row for own in checks for row in own(contrast)):
            keys.append((check, contrast.label, term))
            estimates.append(estimate)
            predicted.append(forecast)
    index = pd.MultiIndex.from_tuples(keys, names=["check", "treatment", "term"])
    values = [(np.clip(e.value, *e.bounds), e.sd, e.df, *e.bounds) for e in estimates]
    table = pd.DataFrame(values, index, ["estimate", "sd", "df", "low", "high"])
    return table.assign(predicted=predicted)


def by_check(table: pd.DataFrame) -> pd.DataFrame:
    """Each check's rows together, on levels in that order, so that pandas can slice them."""
    codes, levels = zip(
        *(table.index.get_level_values(i).factorize() for i in range(3)), strict=True
    )
    index = pd.MultiIndex(levels, codes, names=table.index.names)
    return table.set_axis(index).iloc[np.lexsort(codes[1::-1])]


def _is_constant(values: Tensor, contrast: Contrast) -> bool:
    """Differences of rounding error are not a ranking."""
    values = values[contrast.weight > 0]
    return bool(values.max() - values.min() <= 1e-6 * values.abs().max())


def _rate(contrast: Contrast) -> Iterator[Row]:
    """The targeting curve, which is the top share's gain less everyone's, and two areas of it."""
    priority = contrast.predicted if contrast.priority is None else contrast.priority
    weight, overall = contrast.weight / contrast.weight.sum(), contrast.mean()

    @cache
    def top(share: float) -> Tensor:
        return top_share(priority, weight, share).nan_to_num()

    curve, forecasts = [], []
    for share in SHARES:
        if share == 1 or _is_constant(priority, contrast):
            curve.append(Estimate(0.0, torch.zeros_like(overall.influence)))
            forecasts.append(0.0)
            continue
        inside, (before, after) = top(share), (share + np.array([-0.05, 0.05])).round(2)
        best, edge = contrast.mean(inside), contrast.mean(top(after) - top(before))
        # The cut-off is estimated too, and matters as far as rows near it differ from the top.
        cut = weight * (inside - share) * (best.value - edge.value) / share
        moved = Estimate.of(0.0, cut, weight, contrast.log.cluster).influence
        curve.append(replace(best, influence=best.influence + moved) - overall)
        forecasts.append(contrast.mean_predicted(inside) - contrast.mean_predicted())
    for name, heights in (("qini", SHARES), ("autoc", np.ones_like(SHARES))):
        weights = (heights / len(SHARES)).tolist()
        # Small top shares may lack an arm and have no interval; the areas do not hinge on them.
        parts = [
            replace(p, unseen_error=overall.unseen_error) if np.isinf(p.sd) else p for p in curve
        ]
        yield "rate", name, Estimate.weighted_sum(weights, parts), float(np.dot(weights, forecasts))
    for point in zip(SHARES.tolist(), curve, forecasts, strict=True):
        yield "curve", *point


def _calibration(contrast: Contrast) -> Iterator[Row]:
    predicted = contrast.predicted
    if _is_constant(predicted, contrast):
        yield "calibration", "all", contrast.mean(), contrast.mean_predicted()
        return
    tops = [
        top_share(-predicted, contrast.weight, group / GROUPS).nan_to_num()
        for group in range(GROUPS + 1)
    ]
    for group in range(1, GROUPS + 1):
        inside = tops[group] - tops[group - 1]
        yield (
            "calibration",
            f"group {group}",
            contrast.mean(inside),
            contrast.mean_predicted(inside),
        )
    for slope in _slopes(contrast, predicted[:, None], contrast.scores).values():
        yield "calibration", "slope", slope, 1.0


def _projection(
    contrast: Contrast, features: Sequence[Feature], columns: Sequence[int] | None
) -> Iterator[Row]:
    """Slopes of the gain on covariates, in their own units."""
    x, room = contrast.log.x, max(int(contrast.weight.count_nonzero()) // ROWS_PER_SLOPE, 1)
    if columns is None:
        # Chosen by the predictions alone, so the held-out outcomes play no part in the choice.
        centred = contrast.weight * (contrast.predicted - contrast.mean_predicted())
        relevance = (centred.to(x) @ x).abs() / x.std(0).clamp(min=1e-6)
        chosen = relevance.argsort(descending=True, stable=True)[: min(room, MOST_SLOPES)]
        columns = sorted(chosen.tolist())
    elif len(columns) > 4 * room:
        raise ValueError(
            f"{len(columns)} encoded columns are too many to project on with "
            f"{len(x):,} rows. Name fewer `covariates`."
        )
    design = x[:, list(columns)].double() * x.new_tensor([features[c].scale for c in columns])
    forecasts = _slopes(contrast, design, contrast.predicted)
    for place, slope in _slopes(contrast, design, contrast.scores).items():
        yield "projection", features[columns[place]].name, slope, forecasts[place].value


def _slopes(contrast: Contrast, design: Tensor, response: Tensor) -> dict[int, Estimate]:
    """Weighted least squares with an intercept and HC3 errors, by column of `design`.

    A column that the earlier ones determine, such as a category's last level, is left out.
    """
    weight = contrast.weight / contrast.weight.sum()
    root = weight.sqrt()
    size = (root[:, None] * design).norm(dim=0).clamp(min=1e-300)
    centred = root[:, None] * (design - weight @ design)
    kept = torch.linalg.qr(centred / size, mode="r").R.diagonal().abs() > 1e-5
    basis, triangle = torch.linalg.qr(centred[:, kept])
    hat = torch.linalg.solve_triangular(triangle, basis.T, upper=True)
    response = root * (response - weight @ response)
    residual = response - basis @ (basis.T @ response)
    residual = residual / (1 - basis.square().sum(1)).clamp(min=0.1)
    errors = hat.abs() @ (root * contrast.extrapolation_error) / 2
    slopes = {}
    for place, row, error in zip(kept.nonzero()[:, 0].tolist(), hat, errors, strict=True):
        slope = Estimate.of(float(row @ response), row * residual, weight, contrast.log.cluster)
        slopes[place] = replace(slope, unseen_error=slope.unseen_error + float(error))
    return slopes
