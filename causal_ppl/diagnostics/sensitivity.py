"""Bounds on the bias from a confounder that was not measured.

The bound is that of Chernozhukov, Cinelli, Newey, Sharma and Syrgkanis:
`|bias| <= sqrt(cf_y * cf_d / (1 - cf_d)) * sqrt(E[residual²] E[representer²])`.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import optimize
from scipy.sparse import csgraph
from torch import Tensor

from causal_ppl.diagnostics.contrasts import Contrast, Unavailable
from causal_ppl.frames.covariates import Covariates
from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.inference.estimation.estimates import Estimate, Estimates
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.policy.plans import mean_of

BENCHMARK_ROWS = 10_000
TRIED, SHOWN = 10, 3  # covariates, when none is named
MOST_PREDICTORS = 100
STRONGEST = 0.99
DETERMINED = 0.01  # the variance of a blend of standardised columns, below which it is a constant


def elements(
    effects: Sequence[tuple[Contrast, Estimate]],
    covariates: Covariates,
    named: Mapping[str, tuple[int, ...]] | None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """What bounds at any strength follow from, and the strengths of the benchmark covariates."""
    rows, strengths = [], []
    log = effects[0][0].log
    sample = log.shuffle(np.random.default_rng(0))[:BENCHMARK_ROWS]
    twins = _stand_ins(log.x[sample], covariates)
    groups = named
    if groups is None:
        groups = _most_associated(
            replace(log, y=effects[0][0].nuisance.y)[sample], covariates, twins
        )
        groups |= _modelled_levels(effects[0][0].nuisance, covariates)
    groups = {name: _with_stand_ins(columns, twins) for name, columns in groups.items()}
    swaps = {name: _swapped(log[sample], columns) for name, columns in groups.items()}
    for contrast, estimate in effects:
        bias = _largest_bias(contrast)
        bare = replace(estimate, unseen_error=0.0, imbalance=0.0)
        covariance = (bias.sd**2 + bare.sd**2 - (bare - bias).sd ** 2) / 2
        errors = [estimate.sd, estimate.df, bias.value, bias.sd, covariance]
        rows.append([estimate.value, *errors, *estimate.bounds])
        whole = contrast.on(sample, log[sample])
        found = {name: _strength(whole, contrast.on(sample, own)) for name, own in swaps.items()}
        if named is None:
            found = dict(sorted(found.items(), key=lambda item: -np.prod(item[1]))[:SHOWN])
        strengths += [(len(rows) - 1, name, *pair) for name, pair in found.items()]
    return (
        pd.DataFrame(
            rows,
            index=pd.Index([contrast.label for contrast, _ in effects]),
            columns=["estimate", "sd", "df", "bias", "bias_sd", "covariance", "least", "most"],
        ),
        pd.DataFrame(strengths, columns=["contrast", "name", "cf_y", "cf_d"]),
    )


def _largest_bias(contrast: Contrast) -> Estimate:
    nuisance, weight, (tilt, base) = contrast.nuisance, contrast.log.weight, contrast.tilt
    cluster, treat = contrast.log.cluster, contrast.action.treat / mean_of(base, weight)
    squares = (treat * contrast.score.representer) ** 2
    if not squares.any():
        raise Unavailable(
            "The plan changes nothing for these rows, so there is no effect to bound."
        )
    spread = Estimate.mean(squares, weight, cluster)
    if isinstance(contrast.baseline, MeanOutcome) and nuisance.models[0].logging.doses is None:
        sides = (contrast.action.option, contrast.baseline.option)
        expected = treat**2 * tilt * base * sum(1 / nuisance.probability(o)[1] for o in sides)
        # This form is insensitive to small errors in the propensities; large ones turn it negative.
        debiased = Estimate.mean(2 * expected - squares, weight, cluster)
        spread = debiased if debiased.value > 0 else spread
    noise = Estimate.mean(contrast.residual**2, weight, cluster)
    return Estimate.through(lambda pair: (pair.prod() + 1e-300).sqrt(), [noise, spread])


def _stand_ins(x: Tensor, covariates: Covariates) -> np.ndarray:
    """A code for each encoded column, shared by columns that determine each other.

    Given the rest of a full set of dummies, one of them adds nothing, however strong the set is.
    """
    sources = pd.factorize(pd.Series([feature.source for feature in covariates.features]))[0]
    linked = sources[:, None] == sources
    if len(x) > 2 * x.shape[1]:  # with fewer rows, columns determine each other by chance
        units = torch.nn.functional.normalize((x - x.mean(0)).double(), dim=0)
        variances, blends = torch.linalg.eigh(units.T @ units)
        constant = blends[:, variances < DETERMINED]
        sizes = constant.norm(dim=1)
        is_part = sizes**2 > DETERMINED / 10
        alike = (constant @ constant.T).abs() > 0.1 * sizes.outer(sizes)
        linked |= (alike & is_part & is_part[:, None]).cpu().numpy()
    return csgraph.connected_components(linked)[1]


def _with_stand_ins(columns: tuple[int, ...], twins: np.ndarray) -> tuple[int, ...]:
    own, levels = ([c for c in columns if (c < len(twins)) == side] for side in (True, False))
    return (*np.flatnonzero(np.isin(twins, twins[own])).tolist(), *levels)


def _modelled_levels(nuisance: Nuisance, covariates: Covariates) -> dict[str, tuple[int, ...]]:
    """The covariates whose levels confound: their columns, then their groupings after those."""
    groupings, groups = [*enumerate(nuisance.log.groupings, len(covariates.features))], {}
    for term in nuisance.confounding_levels[:TRIED]:
        if sources := [*dict.fromkeys(groupings[place][1].source for place in term.groupings)]:
            levels = (place for place, grouping in groupings if grouping.source in sources)
            groups[" + ".join(map(str, sources))] = (*covariates.positions(sources), *levels)
    return groups


def _most_associated(
    log: Log, covariates: Covariates, twins: np.ndarray
) -> dict[str, tuple[int, ...]]:
    """The covariates that go most with both the action and an outcome."""
    x, action = log.x.double(), log.inputs().action
    strength = _correlations(x, action).amax(1) * _correlations(x, log.y).amax(1)
    ranked = strength[: log.x.shape[1]].argsort(descending=True, stable=True).tolist()
    groups = {}
    for code in [*dict.fromkeys(twins[ranked])][:TRIED]:
        columns = [column for column in ranked if twins[column] == code]
        names = [*dict.fromkeys(str(covariates.features[column].source) for column in columns)]
        more = f" + {len(names) - SHOWN} more" * (len(names) > SHOWN)
        groups[" + ".join(names[:SHOWN]) + more] = tuple(columns)
    return groups


def _correlations(left: Tensor, right: Tensor) -> Tensor:
    left, right = (
        torch.nn.functional.normalize(side - side.mean(0), dim=0) for side in (left, right)
    )
    return (left.T @ right).abs()


def _swapped(log: Log, columns: tuple[int, ...]) -> Log:
    """The log with `columns` taken from another row that is alike in all the rest.

    Rows are alike if they had the same arm, and the rest predicts the same for those columns.
    """
    x, action = log.x.double(), log.inputs().action
    table = log.x if log.levels is None else torch.cat([log.x, log.levels.to(log.x)], 1)
    own = table[:, list(columns)].double()
    if max(columns) >= x.shape[1]:  # codes have no order to predict, so the pairing is by chance
        own = own.new_tensor(np.random.default_rng(0).normal(size=(len(log), 1)))
    rest = torch.column_stack([x[:, [c for c in range(x.shape[1]) if c not in columns]], action])
    most = min(MOST_PREDICTORS, len(log) // 10)
    rest = rest[:, _correlations(rest, own).amax(1).argsort(descending=True)[:most]]
    rest = rest - rest.mean(0)
    gram = rest.T @ rest + 1e-3 * torch.eye(rest.shape[1]).to(rest)
    fitted = rest @ torch.linalg.solve(gram, rest.T @ own)
    order = torch.linalg.svd(fitted, full_matrices=False).U[:, 0].argsort(stable=True)
    order = order[log.treated[order].long().argsort(stable=True)]
    partner = order[(torch.arange(len(order)).to(order) ^ 1).clamp(max=len(order) - 1)]
    swapped = table.clone()
    swapped[order[:, None], list(columns)] = table[partner[:, None], list(columns)]
    levels = None if log.levels is None else swapped[:, x.shape[1] :].to(log.levels)
    return replace(log, x=swapped[:, : x.shape[1]], levels=levels)


def _strength(whole: Contrast, swapped: Contrast) -> tuple[float, float]:
    """What some covariates add to the fit of the outcome and of the representer.

    Half the mean squared change under a swap is the variance that they explain given the rest,
    which is what refitting without them would lose.
    """
    weight, treat = whole.log.weight, whole.action.treat
    gain_y = weight @ (whole.residual - swapped.residual) ** 2 / 2
    gain_d = weight @ (treat * (whole.score.representer - swapped.score.representer)) ** 2 / 2
    short = (weight @ (treat * whole.score.representer) ** 2 - gain_d).clamp(min=1e-300)
    noise = (weight @ whole.residual**2).clamp(min=1e-300)
    return min(float(gain_y / noise), STRONGEST), min(float(gain_d / short), STRONGEST)


def check_strengths(**strengths: Any) -> None:
    for name, value in strengths.items():
        if not isinstance(value, Real) or not 0 <= float(value) < 1:
            raise ValueError(f"`{name}` is a share from 0 to below 1, such as 0.03, not {value!r}.")


def bounds_table(
    effects: pd.DataFrame,
    strengths: pd.DataFrame,
    cf_y: float,
    cf_d: float,
    prob: float,
) -> pd.DataFrame:
    """For each effect: no confounder, the given one, and ones as strong as the benchmarks."""
    rows: dict[tuple[Hashable, str], dict[str, float]] = {}
    for place, effect in enumerate(effects.itertuples()):
        scenarios = {"none": (0.0, 0.0), "given": (cf_y, cf_d)}
        for like in strengths[strengths.contrast == place].itertuples():
            scenarios[f"like {like.name}"] = like.cf_y, like.cf_d
        robustness = _robustness(effect, prob)
        for name, (on_outcome, on_treatment) in scenarios.items():
            bounds = _bounds(effect, np.sqrt(on_outcome * on_treatment / (1 - on_treatment)), prob)
            rows[effect.Index, name] = {
                "estimate": effect.estimate,
                "sd": effect.sd,
                "lower": bounds.lower[0],
                "upper": bounds.upper[1],
                "bound_lower": bounds.estimate[0],
                "bound_upper": bounds.estimate[1],
                "cf_y": on_outcome,
                "cf_d": on_treatment,
                **robustness,
            }
    index = pd.MultiIndex.from_tuples(rows, names=["treatment", "confounder"])
    table = pd.DataFrame(rows.values(), index=index)
    return table.assign(holds=(table.lower > 0) | (table.upper < 0))


def _bounds(effect: Any, strength: float, prob: float) -> pd.DataFrame:
    """The lowest and the highest effect, each with its own interval."""
    shift = np.array([-strength, strength])
    variance = effect.sd**2 + 2 * shift * effect.covariance + (shift * effect.bias_sd) ** 2
    values, sd = effect.estimate + shift * effect.bias, np.sqrt(variance.clip(0))
    limits = effect.least, effect.most
    ends = Estimates(pd.RangeIndex(2), values, sd, np.full(2, effect.df), limits).table(prob)
    return ends.assign(estimate=values.clip(*limits))


def _robustness(effect: Any, prob: float) -> dict[str, float]:
    """The equal `cf_y` and `cf_d` at which the bound reaches zero, and its interval does."""

    def clearance(strength: float) -> float:
        bounds = _bounds(effect, strength, prob)
        return bounds.lower[0] if effect.estimate > 0 else -bounds.upper[1]

    def share(strength: float) -> float:
        return 2 * strength / (np.hypot(strength, 2) + strength)

    erasing = abs(effect.estimate) / effect.bias
    blurring = optimize.brentq(clearance, 0, 1.001 * erasing) if clearance(0) > 0 else 0.0
    return {"robustness": share(erasing), "robustness_interval": share(blurring)}
