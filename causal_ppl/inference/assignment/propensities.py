"""The probability of each action in the log, known or learned. It owns clipping and support."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.choice_model import ChoiceFit, fit_choices
from causal_ppl.inference.ensemble.learning import Recipe, synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.fitting import jacobians
from causal_ppl.models.families import Bernoulli, Family
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Leaf
from causal_ppl.models.propensity import DosePropensity
from causal_ppl.runtime import chunks

# A learned probability below this fraction of the action's overall share is clipped to it.
FLOOR = 0.02
THIN_CELL = 0.003  # doses in a cell with a smaller share of the log are not supported
DOSE_SUPPORT = 0.2  # of a dose's overall share, below which it is unusual for a subject
FOLDS = 5
RANGE_LEVELS = 12


@dataclass(frozen=True)
class DoseRanges:
    """For each level of a discrete column, the range of logged doses, where it is narrower."""

    column: Tensor  # into the covariates followed by the option's number
    level: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def learn(cls, log: Log) -> "DoseRanges":
        found = []
        ordered, table = log.dose.sort().values, torch.column_stack([log.x, log.option])
        for column, values in enumerate(table.T):
            levels = values[:2_000].unique()
            for level in levels if len(levels) <= RANGE_LEVELS or column == log.x.shape[1] else []:
                doses = log.dose[values == level]
                low, high = doses.min(), doses.max()
                below = torch.searchsorted(ordered, low)
                above = len(ordered) - torch.searchsorted(ordered, high, right=True)
                # An end counts only if chance would have put a dozen doses beyond it.
                tight = [beyond * len(doses) > 12 * len(ordered) for beyond in (below, above)]
                if any(tight):
                    ends = float(low) if tight[0] else -np.inf, float(high) if tight[1] else np.inf
                    found.append([column, float(level), *ends])
        columns = torch.tensor(found, dtype=torch.float64).reshape(-1, 4).T
        return cls(columns[0].long(), columns[1].float(), columns[2].clone(), columns[3].clone())

    def allows(self, x: Tensor, option: Tensor, doses: Tensor) -> Tensor:
        """Shape (rows, options, doses), for `option` and `doses` with a row each or one in all."""
        allowed = torch.ones((), dtype=torch.bool, device=x.device)
        if not len(self.column):
            return allowed
        on_option, level = self.column == x.shape[1], self.level.to(x.device)
        subject = x[:, None, self.column[~on_option]].float() == level[~on_option]
        for applies, side in (
            (subject, ~on_option),
            (option[..., None] == level[on_option], on_option),
        ):
            if side.any():
                low = self.low[side].to(doses).where(applies, -torch.inf).amax(-1, keepdim=True)
                high = self.high[side].to(doses).where(applies, torch.inf).amin(-1, keepdim=True)
                allowed = allowed & (doses[:, None] >= low - 1e-9) & (doses[:, None] <= high + 1e-9)
        return allowed


@dataclass(frozen=True)
class LoggingPolicy:
    """e(x), q(j | x) and f(p | x, j). A known probability in a log overrides the learned one."""

    treated_share: float
    arm: Mixture | None  # of being treated or, with no control arm, of the dose
    option: ChoiceFit
    dose: ChoiceFit | None
    doses: Doses | None
    ranges: DoseRanges | None
    uniform_dose: bool = False

    @property
    def has_control(self) -> bool:
        return self.treated_share < 1

    @property
    def parents(self) -> tuple[int, ...]:
        """The covariates on which treatment depends, by a slope of two deviations or by a term."""
        if self.arm is None:
            return ()
        fit = self.arm.best
        clear = fit.mean.abs() > 2 * fit.covariance.diagonal().sqrt()
        found = {factor.column for term in fit.program.terms for factor in term}
        for site in fit.program.sites:
            if isinstance(site.node, Leaf):
                found |= {
                    c for c, yes in zip(site.node.columns, clear[site.span], strict=True) if yes
                }
        return tuple(sorted(found))

    def _expected(self, log: Log) -> Tensor:
        assert self.arm is not None
        return self.arm.predict(replace(log, propensity=None))

    def with_features(self, log: Log, expected: Tensor | None = None) -> Log:
        """The log with its propensity as baseline columns for the outcome model."""
        if self.arm is None:
            return log
        expected = self._expected(log) if expected is None else expected
        columns = [expected]
        if self.has_control:
            share = expected.new_tensor(self.treated_share)
            columns = [torch.logit(expected, eps=0.005) - share.logit(), 4 * (expected - share)]
        return replace(log, propensity=torch.stack(columns, 1).float())

    def treated(self, log: Log) -> Tensor:
        """P(treated), unclipped."""
        if "treated" in log.known:
            return log.known["treated"]
        if self.arm is None or not self.has_control:
            return torch.full_like(log.weight, self.treated_share)
        return self._expected(log)

    def options(self, log: Log) -> Tensor:
        """Each option's probability given treatment; shape (rows, options)."""
        return log.known.get("options", self.option.probabilities(log.x.double()))

    def cells(self, x: Tensor, option_columns: Tensor) -> Tensor:
        """Each dose cell's probability, for rows of the options table that broadcast with `x`."""
        assert self.dose is not None
        shape = np.broadcast_shapes(x.shape[:-1], option_columns.shape[:-1])
        if self.dose.params is None:
            return self.dose.shares.to(x).expand(*shape, -1)
        parts = (x, option_columns[..., 2:].to(x))
        return self.dose.probabilities(torch.cat([part.expand(*shape, -1) for part in parts], -1))

    def probability(self, log: Log, option: Tensor) -> tuple[Tensor, Tensor]:
        """P(option) for each row, as it is and as clipped. Known probabilities are not clipped."""
        treated = self.treated(log)
        arm = torch.where(option > 0, treated, 1 - treated)
        floor = FLOOR * torch.where(option > 0, self.treated_share, 1 - self.treated_share)
        clipped = arm if "treated" in log.known else arm.clamp(min=floor)
        if len(self.option.shares) == 1:
            return arm, clipped
        place = (option - 1).clamp(min=0)
        rows = chunks(len(log), len(self.option.shares))
        given = torch.cat([self.options(log[r]).gather(1, place[r, None])[:, 0] for r in rows])
        safe = (
            given
            if "options" in log.known
            else given.clamp(min=FLOOR * self.option.shares.to(given)[place])
        )
        if "option" in log.known:
            given, safe = (
                torch.where(option == log.option, log.known["option"], p) for p in (given, safe)
            )
        return arm * given.where(option > 0, 1.0), clipped * safe.where(option > 0, 1.0)

    def arm_support(self, log: Log) -> tuple[Tensor, Tensor]:
        """Whether similar subjects were seen untreated, and whether they were seen treated."""
        treated, share = self.treated(log), self.treated_share
        return 1 - treated >= FLOOR * (1 - share), treated >= FLOOR * share

    def option_support(self, log: Log) -> Tensor:
        shares = self.option.shares.to(log.weight)
        return self.options(log) >= FLOOR * shares

    def dose_support(
        self, x: Tensor, option: Tensor, option_columns: Tensor, doses: Tensor
    ) -> Tensor:
        """Shape (rows, options, doses); `option` and `doses` have a row each, or one in all."""
        assert self.doses is not None and self.ranges is not None
        seen = self.cells(x[:, None], option_columns) >= DOSE_SUPPORT * self.doses.shares.to(x)
        seen = seen & (self.doses.shares.to(x) >= THIN_CELL)
        seen = seen.gather(2, self.doses.cell(doses)[:, None].expand(*seen.shape[:2], -1))
        return seen & self.doses.covers(doses)[:, None] & self.ranges.allows(x, option, doses)

    def supports(self, log: Log) -> Tensor:
        """Whether similar subjects were logged with each row's action."""

        def of_chunk(part: Log) -> Tensor:
            untreated, treated = self.arm_support(part)
            option = part.option[:, None]
            treated = treated & self.option_support(part).gather(1, (option - 1).clamp(min=0))[:, 0]
            if self.doses is not None:
                treated &= self.dose_support(
                    part.x, option, part.options[option], part.dose[:, None]
                )[:, 0, 0]
            return treated.where(part.treated, untreated)

        return torch.cat([of_chunk(log[rows]) for rows in chunks(len(log), 32 + len(log.options))])


def fit_logging_policy(
    log: Log,
    doses: Doses | None,
    rng: np.random.Generator,
    uniform_option: bool = False,
    uniform_dose: bool = False,
) -> tuple[LoggingPolicy, Log]:
    """Learn the logging policy. Also returns the log with its out-of-fold propensity columns."""
    share = (
        float((log.weight * log.treated).sum() / log.weight.sum()) if not log.treated.all() else 1.0
    )
    known = log.known.get("treated")
    arm = expected = None
    if share < 1 and (known is None or known.min() < known.max()):
        arm, expected = _fit_assignment(log, log.treated.double(), Bernoulli, rng)
    elif share == 1 and doses is not None and not uniform_dose:
        arm, expected = _fit_assignment(log, log.dose, Family, rng)

    option, dose, ranges = ChoiceFit(log.options[1:, 2:], log.weight.new_ones(1)), None, None
    if len(log.options) > 2 or doses is not None:
        order = log.shuffle(rng)
        treated = log[order[log.treated[order]][:200_000]]
    if len(log.options) > 2:
        logged = torch.bincount(log.option, minlength=len(log.options))[1:] > 0
        option = replace(option, shares=logged.double() / logged.sum() + 1e-12)
        if not uniform_option:
            option = fit_choices(
                treated.x, treated.option - 1, treated.weight, option.features, rng
            )
    if doses is not None:
        features, ranges = DosePropensity.describe(doses.points), DoseRanges.learn(treated)
        if uniform_dose:
            dose = ChoiceFit(features, _uniform_shares(doses))
        else:
            x = torch.cat([treated.x, treated.options[treated.option, 2:]], 1)
            dose = fit_choices(x, doses.cell(treated.dose), treated.weight, features, rng)
    policy = LoggingPolicy(share, arm, option, dose, doses, ranges, uniform_dose)
    return policy, policy.with_features(log, expected)


def _uniform_shares(doses: Doses) -> Tensor:
    width = doses.upper - doses.lower
    if doses.discrete:
        return torch.full_like(width, 1 / len(width))
    return torch.where(width > 0, width / width.sum() * doses.shares[width > 0].sum(), doses.shares)


def _fit_assignment(
    log: Log, target: Tensor, family: type[Family], rng: np.random.Generator
) -> tuple[Mixture, Tensor]:
    """Model the treatment, and predict each row with the weights refitted without its fold."""
    blind = replace(log.given(0), cluster=None, options=log.options[:1, :2], known={})
    if log.cluster is not None:
        blind = replace(blind, weight=log.weight / _design_effect(log, target))
    mixture = synthesise(blind, target, family.of(target), Recipe(max_depth=3), rng, effort="quick")
    fit, fold = mixture.fits[0], log.folds(FOLDS, rng)
    parts = []
    for rows in (fold == k for k in fold.unique()):
        part = Likelihood.of(blind[rows], target[rows], mixture.family)
        value = jacobians.values(fit.program, fit.mean, part)
        parts.append((rows, *jacobians.expansion(fit.program, fit.mean, part, value, fit.noise)))
    slope = sum(part[1] for part in parts) - fit.precision * fit.mean
    curvature = sum(part[2] for part in parts) + fit.precision.diag()
    expected = torch.empty_like(target)
    for rows, own_slope, own_curvature in parts:
        mean = fit.mean + torch.linalg.solve(curvature - own_curvature, slope - own_slope)
        expected[rows] = replace(mixture, fits=(replace(fit, mean=mean),)).predict(blind[rows])
    return replace(mixture, members=()), expected


def _design_effect(log: Log, target: Tensor) -> float:
    """How many rows one cluster's assignments are worth: its size, if it is treated as a whole."""
    assert log.cluster is not None
    centred = target - target.mean()
    return max(
        1.0, float(torch.bincount(log.cluster, centred).square().sum() / centred.square().sum())
    )
