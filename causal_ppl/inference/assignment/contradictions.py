"""Holding claimed propensities against the actions that were logged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from causal_ppl.frames.known import is_uniform
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.inference.assignment.weights import effective_size
from causal_ppl.runtime import warn

# A gap in log odds that passes however many rows show it: 0.5 against 0.44, or 0.1 against 0.125.
TOLERANCE = 0.25
FALSE_ALARMS = 1e-3  # for a whole log, if the claim is off by exactly that much
TESTED_ROWS, SEARCHED_ROWS = 200_000, 10_000
LEAVES, LEAST_LEAF = 8, 20
MOST_CHOICES = 8  # more are merged into this many runs, for the tests by covariate


@dataclass(frozen=True)
class Gap:
    """Rows whose share of an action is not what was claimed."""

    action: str
    claimed: float
    logged: float
    rows: int
    where: str = ""

    def __str__(self) -> str:
        return (
            f"in {self.rows:,} rows{self.where}, the assumed chance of {self.action} is "
            f"{self.claimed:.3g} on average, but its logged share is {self.logged:.3g}"
        )


@dataclass(frozen=True)
class Claim:
    """Each row's claimed chance of each choice, and the choice that it got."""

    log: Log
    chosen: np.ndarray
    chances: np.ndarray  # (rows or 1, choices)
    actions: Sequence[str]

    def gap(self, sources: Sequence[Any]) -> Gap | None:
        """The first plain contradiction: overall, in a band of chances, or by the covariates."""
        overall = self._overall()
        if overall is not None or len(self.actions) == 1:
            return overall
        claim = self._merged()
        residual = np.eye(len(claim.actions))[claim.chosen] - claim.chances
        tests = [*claim._bands(), *claim._predicted(residual, sources)]
        count = sum(int(codes.max()) + 1 for _, codes, _ in tests)
        gaps = (claim._by_group(*test, count) for test in tests)
        return next(filter(None, gaps), None)

    @property
    def _weight(self) -> np.ndarray:
        return self.log.weight.cpu().numpy()

    def _overall(self) -> Gap | None:
        weight, count = self._weight / self._weight.sum(), len(self.actions)
        claimed = self.chances[0] if len(self.chances) == 1 else weight @ self.chances
        logged = np.bincount(self.chosen, weight, count)
        rows = self._effective_rows(np.zeros_like(self.chosen))
        worst = _least_likely(claimed, logged, rows, count)
        if worst is None:
            return None
        return Gap(self.actions[worst], claimed[worst], logged[worst], len(weight))

    def _merged(self) -> Claim:
        count = len(self.actions)
        if len(self.chances) > 1 or count <= MOST_CHOICES:
            return self
        runs = np.arange(count) * MOST_CHOICES // count
        ends = [np.flatnonzero(runs == run)[[0, -1]] for run in range(MOST_CHOICES)]
        actions = [f"the run from {self.actions[a]} to {self.actions[b]}" for a, b in ends]
        return Claim(self.log, runs[self.chosen], np.bincount(runs, self.chances[0])[None], actions)

    @property
    def _choices(self) -> range:
        """Of two choices, one says it all."""
        return range(len(self.actions) == 2, len(self.actions))

    def _bands(self) -> Iterator[tuple[int, np.ndarray, str]]:
        for choice in self._choices if len(self.chances) > 1 else ():
            # Rounded, or 1 - (1 - p) on controls would fall in another band than p.
            odds = special.logit(self.chances[:, choice].clip(1e-9, 1 - 1e-9)).round(4)
            for band in (np.sign(odds - np.median(odds)), np.floor(2 * odds)):
                codes = np.unique(band, return_inverse=True)[1]
                yield choice, codes, " with like chances"

    def _predicted(
        self, residual: np.ndarray, sources: Sequence[Any]
    ) -> Iterator[tuple[int, np.ndarray, str]]:
        """Groups that are found on one half of the rows and tested on the other; -1 is neither."""
        from sklearn.tree import DecisionTreeRegressor

        x = self.log.x.cpu().numpy()
        if len(x) < 4 * LEAST_LEAF or not x.shape[1]:
            return
        units = np.arange(len(x)) if self.log.cluster is None else self.log.cluster.cpu().numpy()
        for half in (units % 2 == 0, units % 2 == 1):
            searched = np.flatnonzero(~half)[:SEARCHED_ROWS]
            if not len(searched) or not half.any():
                return
            known, errors, weight = x[searched], residual[searched], self._weight[searched]
            tree = DecisionTreeRegressor(
                max_leaf_nodes=LEAVES,
                min_samples_leaf=LEAST_LEAF,
                max_features=min(x.shape[1], 50),
                random_state=0,
            ).fit(known, errors, weight)
            leaves = np.unique(tree.apply(x), return_inverse=True)[1]
            directions = (errors - errors.mean(0)).T * weight @ known
            for choice in self._choices:
                index = x @ directions[choice].astype(x.dtype)
                fifths = np.quantile(index[searched], [0.2, 0.4, 0.6, 0.8]).searchsorted(index)
                for codes, use in (
                    (fifths, directions[choice]),
                    (leaves, tree.feature_importances_),
                ):
                    column = sources[int(np.abs(use).argmax())]
                    yield choice, np.where(half, codes, -1), f" that {column!r} helps to pick out"

    def _by_group(self, choice: int, codes: np.ndarray, where: str, tests: int) -> Gap | None:
        inside = codes >= 0
        weight, codes = self._weight * inside, codes * inside
        mass = np.bincount(codes, weight).clip(1e-300)
        claimed = np.bincount(codes, weight * self.chances[:, choice]) / mass
        logged = np.bincount(codes, weight * (self.chosen == choice)) / mass
        worst = _least_likely(claimed, logged, self._effective_rows(codes, weight), tests)
        if worst is None:
            return None
        rows = int((inside & (codes == worst)).sum())
        return Gap(self.actions[choice], claimed[worst], logged[worst], rows, where)

    def _effective_rows(self, codes: np.ndarray, weight: np.ndarray | None = None) -> np.ndarray:
        """Kish's count for each group, less as far as a cluster's rows are assigned together."""
        weight = self._weight if weight is None else weight
        squares = np.bincount(codes, weight**2)
        if self.log.cluster is not None:
            cluster = self.log.cluster.cpu().numpy()
            cells, cell = np.unique(cluster * len(squares) + codes, return_inverse=True)
            joint = np.bincount(cells % len(squares), np.bincount(cell, weight) ** 2)
            squares = squares + _agreement(cluster, self.chosen) * (joint - squares)
        return np.bincount(codes, weight) ** 2 / squares.clip(1e-300)


def _agreement(cluster: np.ndarray, chosen: np.ndarray) -> float:
    """How much more often rows of one cluster get the same choice than any two: 0 to 1."""

    def pairs(keys: np.ndarray) -> float:
        counts = np.unique(keys, return_counts=True)[1]
        return float(counts @ (counts - 1))

    anywhere = pairs(chosen) / (len(chosen) * (len(chosen) - 1))
    if anywhere == 1 or not pairs(cluster):
        return 1.0
    together = pairs(cluster * (chosen.max() + 1) + chosen) / pairs(cluster)
    return max(0.0, (together - anywhere) / (1 - anywhere))


def _least_likely(
    claimed: np.ndarray, logged: np.ndarray, rows: np.ndarray, tests: int
) -> int | None:
    """The share that a binomial test rejects most firmly, even with the tolerance; if any."""
    odds = special.logit(claimed.clip(1e-12, 1 - 1e-12))
    got, others = logged.clip(0, 1) * rows, (1 - logged.clip(0, 1)) * rows
    too_many = special.betainc(got + 1e-9, others + 1, special.expit(odds + TOLERANCE))
    too_few = special.betainc(others + 1e-9, got + 1, special.expit(TOLERANCE - odds))
    chances = np.minimum(too_many, too_few)
    return int(chances.argmin()) if chances.min() < FALSE_ALARMS / tests else None


def arm_gap(log: Log, schema: Schema, treated: Tensor) -> Gap | None:
    """Where the log contradicts these chances of being treated, or the known ones of each arm."""
    arms, log, treated = schema.actions.arms, log[:TESTED_ROWS], treated[:TESTED_ROWS, None]
    assert arms is not None
    actions = [f"{arms.source} = {label!r}" for label in arms.labels]
    chosen, given = log.option, log.known.options
    if given is None:
        chosen, given = log.treated.long(), torch.ones_like(treated)
        actions = [actions[0], actions[1] if len(actions) == 2 else "any treatment"]
    chances = torch.cat([1 - treated, treated * given], 1).cpu().numpy()
    claim = Claim(log, chosen.cpu().numpy(), chances, actions)
    return claim.gap([feature.source for feature in schema.covariates.features])


def refuse_contradicted(log: Log, schema: Schema, even_options: Tensor, remedy: str) -> None:
    """Refuse given propensities that the log plainly contradicts.

    `even_options` are the candidates' chances if they were drawn uniformly.
    """
    roles, actions, treated = (
        schema.roles,
        schema.actions,
        log[log.treated.nonzero()[:TESTED_ROWS, 0]],
    )
    if log.known.treated is not None and (gap := arm_gap(log, schema, log.known.treated)):
        raise _refusal("propensity", roles.propensity, gap, _likely_slip(log, schema) + remedy)
    if len(treated) < 2:
        return
    sources = [feature.source for feature in schema.covariates.features]
    choices = []
    if roles.candidate_propensity is not None:
        source = roles.treatment if actions.candidate is None else actions.candidate
        names = [f"{source} = {label!r}" for label in actions.labels]
        sizes = (torch.bincount(treated.option, minlength=len(names) + 1)[1:] > 0).double()
        own = treated.known.option, treated.option - 1, sizes, even_options
        choices.append(("candidate_propensity", names, *own))
    if roles.dose_propensity is not None and (doses := actions.doses):
        names = [f"{roles.dose} near {dose:.3g}" for dose in doses.values.tolist()]
        own = treated.known.dose, doses.bin_of(treated.dose), doses.sizes, doses.uniform_shares
        choices.append(("dose_propensity", names, *own))
    for setting, names, known, chosen, sizes, even in choices:
        value, sizes = getattr(roles, setting), sizes.to(treated.weight)
        if known is not None and known.min() < known.max():
            gap = _excess(treated, chosen, known * sizes[chosen], names, setting)
        else:
            chances = even if is_uniform(value) else known[0] * sizes  # type: ignore[index]
            claim = Claim(treated, chosen.cpu().numpy(), chances.cpu().numpy()[None], names)
            gap = claim.gap(sources)
        if gap is not None:
            meaning = "It must be the chance, or density, of what a row got, given treatment. "
            raise _refusal(setting, value, gap, meaning + remedy)


def _excess(
    log: Log, chosen: Tensor, chance: Tensor, names: Sequence[str], setting: str
) -> Gap | None:
    """For chances of the logged choice alone: weighted by them, its rows stand for all, once.

    They stand for fewer if it was not open to all, so only an excess is a contradiction.
    """
    weight = log.weight / log.weight.sum()
    stands_for = torch.bincount(chosen, weight / chance, len(names))
    logged = torch.bincount(chosen, weight, len(names))
    if log.cluster is None:
        squares = torch.bincount(chosen, (weight / chance) ** 2, len(names))
    else:
        cells, cell = (chosen + len(names) * log.cluster).unique(return_inverse=True)
        sums = torch.bincount(cell, weight / chance)
        squares = torch.bincount(cells % len(names), sums**2, len(names))
    errors = (stands_for - np.exp(TOLERANCE)) / squares.sqrt().clamp(min=1e-300)
    limit, worst = -special.ndtri(FALSE_ALARMS / len(names)), int(errors.argmax())
    if errors[worst] > limit:
        share = float(logged[worst])
        return Gap(names[worst], share / float(stands_for[worst]), share, len(log))
    usual = float(logged @ stands_for)
    rows = effective_size(weight * logged[chosen] / chance)
    if usual * (1 + limit / rows**0.5) < np.exp(-TOLERANCE):
        warn(
            f"Weighted by `{setting}`, the rows with a choice stand for only {usual:.0%} of all "
            "treated rows. Either the given chances are too high, or choices were not open to "
            "every subject; values lean on the outcome model by as much."
        )
    return None


def _likely_slip(log: Log, schema: Schema) -> str:
    given, meaning = log.known.treated, "It must be each row's chance of being treated. "
    assert given is not None
    if log.known.options is None:
        slips = {
            "the control: pass 1 - p": 1 - given,
            "the logged arm: pass p on treated rows, and 1 - p on controls": given.where(
                log.treated, 1 - given
            ),
        }
        for slip, meant in slips.items():
            if arm_gap(log, schema, meant) is None:
                return f"{meaning}It looks like the chance of {slip}. "
    return f"{meaning}The chance of the logged arm is a common slip. "


def _refusal(setting: str, value: Any, gap: Gap, advice: str) -> ValueError:
    return ValueError(f"The log contradicts {setting}={value!r}: {gap}. {advice}")
