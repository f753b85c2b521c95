"""How the log assigned its actions: overlap, and covariate balance before and after weighting."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from causal_ppl.frames.actions import Actions
from causal_ppl.frames.features import Feature
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.inference.assignment.propensities import LoggingPolicy
from causal_ppl.inference.assignment.weights import pareto_k
from causal_ppl.inference.estimation.estimates import Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.search.level_screening import Between, single_terms

MAX_UNSUPPORTED, MIN_EFFECTIVE_SHARE = 0.02, 0.2
MAX_IMBALANCE = 0.1
SUPPORT_CELLS = 1_000_000
MOST_CANDIDATE_COLUMNS = 10
BINS = 20

Measure = Callable[[Tensor, Tensor], Estimate]  # of a covariate, under row weights


@dataclass(frozen=True)
class Decision:
    """One step of assignment (the arm, the candidate or the dose), on the rows that faced it."""

    kind: str
    column: Hashable
    labels: Sequence[Hashable]
    nuisance: Nuisance
    code: Tensor  # each row's place in `labels`
    chance: Tensor  # of what each row got, as it is and as clipped
    clipped: Tensor
    unsupported: Tensor  # by label: the share of subjects who almost never get it

    @property
    def log(self) -> Log:
        return self.nuisance.log

    @property
    def weight(self) -> Tensor:
        """Stabilised: it makes the choice independent of the covariates, and keeps its shares."""
        shares = torch.bincount(self.code, self.log.weight) / self.log.weight.sum()
        return self.log.weight * shares[self.code] / self.clipped


def _unsupported(
    nuisance: Nuisance, width: int, supported: Callable[[LoggingPolicy, Log], Tensor]
) -> Tensor:
    rows = nuisance.log.shuffle(np.random.default_rng(0))[: max(SUPPORT_CELLS // width, 200)]
    sample = nuisance.only(rows)
    seen = sample.each(lambda models, log, _: [supported(models.logging, log)])[0]
    return sample.log.weight @ (1 - seen) / sample.log.weight.sum()


def _arm_support(logging: LoggingPolicy, log: Log, several: bool) -> Tensor:
    untreated, treated = logging.arm_support(log)
    return torch.column_stack(
        [untreated, treated[:, None] & logging.option_support(log) if several else treated]
    )


def _dose_support(logging: LoggingPolicy, log: Log) -> Tensor:
    assert logging.doses is not None
    option, points = log.option[:, None], logging.doses.points.to(log.dose)[None]
    return logging.dose_support(log, option, log.options[option], points)[:, 0]


def _decisions(nuisance: Nuisance, actions: Actions) -> Iterator[Decision]:
    log, arms, doses = nuisance.log, actions.arms, actions.doses
    treated = nuisance.only(log.treated)
    if arms:
        several, code = len(arms.labels) > 2, log.option.clamp(max=len(arms.labels) - 1)
        own = nuisance.each(
            lambda models, part, _: (
                models.logging.probability(part, part.option)
                if several
                else models.logging.arm_probability(part, part.treated)
            )
        )
        unsupported = _unsupported(nuisance, 32, partial(_arm_support, several=several))
        yield Decision("arm", arms.source, arms.labels, nuisance, code, own[0], own[1], unsupported)
    if not len(treated.log):
        return
    if actions.candidate is not None:
        chance, clipped = treated.each(
            lambda models, part, _: models.logging.option_probability(part, part.option)
        )
        yield Decision(
            "candidate",
            actions.candidate,
            actions.labels,
            treated,
            treated.log.option - 1,
            chance,
            clipped,
            _unsupported(treated, len(actions.labels), LoggingPolicy.option_support),
        )
    if doses:
        chance, clipped = treated.each(
            lambda models, part, _: models.logging.dose_probability(part, part.dose)
        )
        yield Decision(
            "dose",
            doses.feature.source,
            doses.values.tolist(),
            treated,
            doses.bin_of(treated.log.dose),
            chance,
            clipped,
            _unsupported(treated, 64, _dose_support),
        )


def overlap(nuisance: Nuisance, schema: Schema) -> pd.DataFrame:
    """A row for each logged arm, candidate and bin of doses."""
    decisions = [*_decisions(nuisance, schema.actions)]
    table = pd.concat(map(_overlap_of, decisions), ignore_index=True)
    # Left to infer, pandas would turn an arm 1 that stands beside a dose 0.5 into 1.0.
    keys = [(own.column, own.labels[k]) for own in decisions for k in own.code.unique().tolist()]
    levels = [pd.Index(level, dtype=object) for level in zip(*keys, strict=True)]
    table.index = pd.MultiIndex.from_arrays(levels, names=["column", "action"])
    thin = table.ess < MIN_EFFECTIVE_SHARE * table.pop("unweighted")
    return table.assign(flagged=thin | (table.unsupported > MAX_UNSUPPORTED))


def _overlap_of(decision: Decision) -> pd.DataFrame:
    parts = decision.code, decision.weight, decision.log.weight, decision.chance, decision.clipped
    code, weight, given, chance, clipped = (part.cpu().numpy() for part in parts)
    present, place, counts = np.unique(code, return_inverse=True, return_counts=True)
    members = np.split(place.argsort(kind="stable"), counts.cumsum()[:-1])

    def effective_sizes(own: np.ndarray) -> np.ndarray:
        return np.bincount(place, own) ** 2 / np.bincount(place, own**2).clip(1e-300)

    columns = {
        "n": counts,
        "ess": effective_sizes(weight),
        # Rounded, since it is one subject's.
        "min_propensity": [float(f"{chance[own].min():.3g}") for own in members],
        "clipped": np.bincount(place, clipped > 1.000001 * chance).astype(int),
        "unsupported": decision.unsupported.cpu().numpy()[present],
        "pareto_k": [pareto_k(weight[own]) for own in members],
        "unweighted": effective_sizes(given),
    }
    return pd.DataFrame(columns)


def propensity_histogram(nuisance: Nuisance, schema: Schema) -> pd.DataFrame:
    """For each arm, the share of its rows by their chance of being treated."""
    log, arms = nuisance.log, schema.actions.arms
    assert arms is not None
    place = ((1 - nuisance.probability(0)[0]) * BINS).long().clamp(0, BINS - 1)
    arm = log.option.clamp(max=len(arms.labels) - 1)
    mass = torch.bincount(arm * BINS + place, log.weight, len(arms.labels) * BINS).view(-1, BINS)
    return pd.DataFrame(
        (mass / mass.sum(1, keepdim=True)).T.cpu().numpy(),
        index=pd.Index(np.arange(BINS) / BINS, name="propensity"),
        columns=pd.Index(arms.labels, name=arms.source),
    )


def _deviations(values: Tensor, weight: Tensor) -> Tensor:
    return values - weight @ values / weight.sum()


def _variance(values: Tensor, weight: Tensor) -> Tensor:
    return weight @ _deviations(values, weight) ** 2 / weight.sum()


def _mean_difference(decision: Decision, arm: int, x: Tensor, weight: Tensor) -> Estimate:
    """In units of the two arms' pooled deviation before weighting."""
    sides = [decision.code == code for code in (arm, 0)]
    spread = torch.stack([_variance(x, decision.log.weight * side) for side in sides]).mean()
    x = x / spread.sqrt().clamp(min=1e-6)
    means = [Estimate.mean(x, weight * side, decision.log.cluster) for side in sides]
    return means[0] - means[1]


def _correlation(decision: Decision, amount: Tensor, x: Tensor, weight: Tensor) -> Estimate:
    spread = _variance(x, decision.log.weight) * _variance(amount, decision.log.weight)
    product = _deviations(x, weight) * _deviations(amount, weight)
    return Estimate.mean(product / spread.sqrt().clamp(min=1e-6), weight, decision.log.cluster)


def _measures(
    decision: Decision, action: Sequence[Feature]
) -> dict[Hashable, tuple[Measure, Tensor]]:
    """For each part of the action: how to measure a covariate against it, and its values."""
    log = decision.log
    if decision.kind == "arm":
        present = decision.code.unique().tolist()
        arms = present[1:] if present[0] == 0 else []
        return {
            decision.labels[arm]: (partial(_mean_difference, decision, arm), decision.code == arm)
            for arm in arms
        }
    if decision.kind == "dose":
        return {decision.column: (partial(_correlation, decision, log.dose), log.dose)}
    # A candidate's features come after the flags for single candidates, and say more.
    columns = range(2, len(action))[-MOST_CANDIDATE_COLUMNS:]
    described = [c for c in columns if action[c].source != decision.column] or columns
    amounts = {action[c].name: log.options[log.option, c] for c in described}
    return {name: (partial(_correlation, decision, own), own) for name, own in amounts.items()}


def _by_level(decision: Decision, amount: Tensor) -> Iterator[tuple[str, float, float, float]]:
    """The correlation ratio of the action with each grouping: before, after, and its chance size.

    After is under the weights that estimates use, which balance outright the levels that need it.
    """
    log, balanced = decision.log, decision.nuisance.confounding_levels
    labels = (t for t in single_terms(log, declared_only=True) if not t.is_flagged(log))
    terms = list(dict.fromkeys([*labels, *balanced]))
    if not terms:
        return
    before, after = (w * _deviations(amount.double(), w) for w in (log.weight, decision.weight))
    if balanced:
        after = log.weight * decision.nuisance.balancer.purged(after / log.weight.clamp(min=1e-300))
    for term in terms:
        tests = [Between.of(term.codes(log), part.cpu().numpy()) for part in (before, after)]
        first, last = (max(test.share, 0) ** 0.5 for test in tests)
        # The sd at which a Normal estimate of this size would be as significant.
        size = max(-special.ndtri(max(tests[1].p_value, 1e-300) / 2), 1e-3)
        yield (
            f"levels of {term.name(log)}",
            first,
            last,
            last / size if last else tests[1].sd ** 0.5,
        )


def balance(nuisance: Nuisance, schema: Schema) -> pd.DataFrame:
    """How strongly each covariate goes with each part of the action."""
    keys, rows = [], []
    for decision in _decisions(nuisance.comparable(), schema.actions):
        log, weight = decision.log, decision.weight
        name = "mean difference" if decision.kind == "arm" else "correlation"
        for label, (measure, amount) in _measures(decision, schema.actions.features).items():
            for feature, x in zip(schema.covariates.features, log.x.T, strict=True):
                before, after = (measure(x.double(), w) for w in (log.weight, weight))
                keys.append((label, feature.name))
                rows.append((name, before.value, after.value, after.sd, after.df))
            for levels, first, last, sd in _by_level(decision, amount):
                keys.append((label, levels))
                rows.append(("correlation ratio", first, last, sd, np.inf))
    index = pd.MultiIndex.from_tuples(keys, names=["treatment", "covariate"])
    table = pd.DataFrame(rows, index=index, columns=["measure", "before", "after", "sd", "df"])
    # Beyond what chance would give anywhere in the table, and large enough to matter.
    chance = table.sd * special.stdtrit(
        table.pop("df").astype(float), 1 - 0.025 / max(len(rows), 1)
    )
    return table.assign(flagged=table.after.abs() > np.maximum(chance, MAX_IMBALANCE))
