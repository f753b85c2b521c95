"""The probability of each action in the log, known or learned. It owns clipping and support."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import KnownPropensities, Log
from causal_ppl.inference.assignment.choice_model import ChoiceFit, fit_choices
from causal_ppl.inference.assignment.dose_ranges import DoseRanges
from causal_ppl.inference.assignment.exclusions import Exclusions
from causal_ppl.inference.assignment.level_traits import learn_traits, with_traits
from causal_ppl.inference.assignment.weights import FLOOR, clipped
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.model_averaging import single
from causal_ppl.inference.ensemble.searches import affine_and_rules
from causal_ppl.inference.fitting import jacobians
from causal_ppl.models.families import Bernoulli, Family
from causal_ppl.models.levels import Levels
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Leaf
from causal_ppl.models.propensity import DosePropensity
from causal_ppl.runtime import chunks

THIN_BIN = 0.003  # doses in a bin with a smaller share of the log are not supported
DOSE_SUPPORT = 0.2  # of a dose's overall share, below which it is unusual for a subject
FOLDS = 5
# The baseline may be any smooth curve in the propensity's logit, as bumps at these knots. Otherwise
# its bends pass for an effect where one arm is rare. With fewer rows, two slopes must do.
KNOTS, CURVED_ROWS = (-3.0, -1.5, 0.0, 1.5, 3.0), 2_000
CHOICE_ROWS = 200_000  # treated rows, from which candidates' and doses' chances are learned
NEVER = 1e-9  # an option with a smaller share was never logged
SURELY_LOGGED = 10  # rows per candidate, at which under 1 in 20,000 of them is missed by chance

Probabilities = tuple[Tensor, Tensor]  # as they are, and as clipped; known ones never are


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
    uniform_option: bool = False
    exclusions: Exclusions | None = None
    traits: tuple[Levels, ...] = ()
    knots: tuple[float, ...] = ()
    blend: Callable[[Log, Tensor], Tensor] | None = None  # with a user's model; never saved

    @property
    def has_control(self) -> bool:
        return self.treated_share < 1

    @property
    def parents(self) -> tuple[int, ...]:
        """The covariates on which treatment depends, by a slope of two deviations or by a rule."""
        if self.arm is None:
            return ()
        fit = self.arm.best
        clear = fit.mean.abs() > 2 * fit.covariance.diagonal().sqrt()
        found = {factor.column for rule in fit.program.rules for factor in rule}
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
        # A level's own intercept would carry each fitted row's action into its outcome model.
        expected = self._expected(log.without_levels()) if expected is None else expected
        return replace(log, propensity=self._features(expected))

    def _features(self, expected: Tensor) -> Tensor:
        columns = [expected]
        if self.has_control:
            share = expected.new_tensor(self.treated_share)
            logit = torch.logit(expected, eps=0.005) - share.logit()
            bumps = (2 * torch.exp(-((logit - knot) ** 2) / 2) for knot in self.knots)
            columns = [*bumps, logit, 4 * (expected - share)]
        return torch.stack(columns, 1).float()

    def feature_range(self) -> np.ndarray:
        """Those columns at propensities, or at expected doses, from the lowest to the highest."""
        ends = (0.0, 1.0)
        if self.doses and not self.has_control:
            ends = float(self.doses.lower[0]), float(self.doses.upper[-1])
        return self._features(torch.linspace(*ends, 201)).numpy()

    def treated(self, log: Log) -> Tensor:
        """P(treated), unclipped."""
        if log.known.treated is not None:
            return log.known.treated
        if self.arm is None or not self.has_control:
            return torch.full_like(log.weight, self.treated_share)
        chance = self._expected(log)
        chance = (self.blend(log, chance) if self.blend else chance).clamp(NEVER, 1 - NEVER)
        if self.exclusions is None:
            return chance
        certain = self.exclusions.certain(log)
        return chance.where(certain.isnan(), certain)

    def had_a_chance(self, log: Log) -> Tensor:
        """Whether each row could have been in either arm."""
        if log.known.treated is not None:
            return (log.known.treated > 0) & (log.known.treated < 1)
        if self.exclusions is None:
            return torch.ones_like(log.treated)
        return self.exclusions.certain(log).isnan()

    def columns(self, log: Log) -> Tensor:
        """What the models of options and doses read of each subject."""
        return with_traits(log, self.traits)

    def options(self, log: Log) -> Tensor:
        """Each option's probability given treatment; shape (rows, options)."""
        known = log.known.options
        return self.option.probabilities(self.columns(log).double()) if known is None else known

    def bins(self, x: Tensor, option_columns: Tensor) -> Tensor:
        """Each dose bin's probability, for subjects' `columns` and options' that broadcast."""
        assert self.dose is not None
        shape = np.broadcast_shapes(x.shape[:-1], option_columns.shape[:-1])
        if self.dose.params is None:
            return self.dose.shares.to(x).expand(*shape, -1)
        return self.dose.probabilities(x, option_columns[..., 2:].to(x))

    def arm_probability(self, log: Log, treated: Tensor) -> Probabilities:
        """Of being treated at all where `treated` is true, and of not being elsewhere."""
        chance = self.treated(log)
        chance = chance.where(treated, 1 - chance)
        if log.known.treated is not None:
            return chance, chance.where(chance > 0, 1.0)
        share = chance.new_tensor(self.treated_share)
        return chance, clipped(chance, share.where(treated, 1 - share))

    def option_probability(self, log: Log, option: Tensor) -> Probabilities:
        """Of each row's option given treatment; one for the control."""
        if len(self.option.shares) == 1:
            return torch.ones_like(log.weight), torch.ones_like(log.weight)
        place = (option - 1).clamp(min=0)
        rows = chunks(len(log), len(self.option.shares))
        raw = safe = torch.cat([self.options(log[r]).gather(1, place[r, None])[:, 0] for r in rows])
        if log.known.options is None:
            safe = clipped(raw, self.option.shares.to(raw)[place])
        if (known := log.known.option) is not None:
            raw, safe = (known.where(option == log.option, chance) for chance in (raw, safe))
        return raw.where(option > 0, 1.0), safe.where((option > 0) & (safe > 0), 1.0)

    def probability(self, log: Log, option: Tensor) -> Probabilities:
        """Of each row's option, the control included."""
        arm, given = self.arm_probability(log, option > 0), self.option_probability(log, option)
        return arm[0] * given[0], arm[1] * given[1]

    def dose_probability(self, log: Log, dose: Tensor) -> Probabilities:
        """Of the bin of each row's dose, given its option."""
        assert self.doses is not None
        place, x = self.doses.bin_of(dose), self.columns(log)
        parts = [
            self.bins(x[r].double(), log.options[log.option[r]]).gather(1, place[r, None])[:, 0]
            for r in chunks(len(log), 64 + log.options.shape[1])
        ]
        raw = torch.cat(parts)
        safe = clipped(raw, self.doses.shares.to(raw)[place])
        if log.known.dose is None:
            return raw, safe
        known = log.known.dose * self.doses.sizes.to(raw)[place]
        is_logged = place == self.doses.bin_of(log.dose)
        return known.where(is_logged, raw), known.where(is_logged, safe)

    def evenness(self, log: Log) -> Tensor:
        """Weights under which each row's option and dose are as if drawn without regard to it."""
        weight = 1 / self.probability(log, log.option)[1]
        weight = weight.where(~log.treated, weight / int((self.option.shares > NEVER).sum()))
        if self.doses is None:
            return weight
        shares = self.doses.shares.to(weight)[self.doses.bin_of(log.dose)]
        return weight * (shares / self.dose_probability(log, log.dose)[1]).where(log.treated, 1.0)

    def assuming_uniform(self, log: Log, options: bool, doses: bool) -> LoggingPolicy:
        """This policy for a log whose candidates, or doses, were drawn with equal chances."""
        policy = self
        if options:
            counts = torch.bincount(log.option, minlength=len(log.options))[1:].cpu()
            # Where candidates were logged only a few times, some that were on offer never were.
            sparse = counts.sum() <= SURELY_LOGGED * counts.count_nonzero()
            offered = (counts > 0) | (sparse & (self.option.shares.cpu() > NEVER))
            shares = offered.double() / offered.sum() + NEVER / 1_000
            even = ChoiceFit(self.option.features, shares)
            policy = replace(policy, option=even, uniform_option=True)
        if doses:
            assert self.doses is not None
            even = ChoiceFit(DosePropensity.describe(self.doses.points), self.doses.uniform_shares)
            policy = replace(policy, dose=even, uniform_dose=True)
        return policy

    def arm_support(self, log: Log) -> tuple[Tensor, Tensor]:
        """Whether similar subjects were seen untreated, and whether they were seen treated."""
        treated, share = self.treated(log), self.treated_share
        return 1 - treated >= FLOOR * (1 - share), treated >= FLOOR * share

    def option_support(self, log: Log, places: Tensor | slice = slice(None)) -> Tensor:
        """Shape (rows, places), for places among the options that are not the control."""
        least = FLOOR * self.option.shares.to(log.weight)[places]
        if log.known.options is not None:
            return log.known.options[:, places] >= least
        if self.option.params is None:
            return torch.ones_like(least, dtype=torch.bool).expand(len(log), -1)
        return self.option.probabilities(self.columns(log).float())[:, places] >= least

    def dose_support(
        self, log: Log, option: Tensor, option_columns: Tensor, doses: Tensor
    ) -> Tensor:
        """Shape (rows, options, doses); `option` and `doses` have a row each, or one in all."""
        assert self.doses is not None and self.ranges is not None
        x = self.columns(log)
        seen = self.bins(x[:, None], option_columns) >= DOSE_SUPPORT * self.doses.shares.to(x)
        seen = seen & (self.doses.shares.to(x) >= THIN_BIN)
        seen = seen.gather(2, self.doses.bin_of(doses)[:, None].expand(*seen.shape[:2], -1))
        return seen & self.doses.covers(doses)[:, None] & self.ranges.allows(log.x, option, doses)

    def supports(self, log: Log) -> Tensor:
        """Whether similar subjects were logged with each row's action."""

        def of_chunk(part: Log) -> Tensor:
            untreated, treated = self.arm_support(part)
            option = part.option[:, None]
            treated = treated & self.option_support(part).gather(1, (option - 1).clamp(min=0))[:, 0]
            if self.doses is not None:
                treated &= self.dose_support(
                    part, option, part.options[option], part.dose[:, None]
                )[:, 0, 0]
            return treated.where(part.treated, untreated)

        return torch.cat([of_chunk(log[rows]) for rows in chunks(len(log), 32 + len(log.options))])


def fit_logging_policy(
    log: Log,
    doses: Doses | None,
    rng: np.random.Generator,
    uniform_option: bool = False,
    uniform_dose: bool = False,
    like: LoggingPolicy | None = None,
) -> tuple[LoggingPolicy, Log]:
    """Learn the logging policy. Also returns the log with its out-of-fold propensity columns.

    It keeps the exclusions and knots of a policy that it is `like`, so the two can be combined.
    Choices in which that one found no pattern are not searched for one again.
    """
    share = (
        float((log.weight * log.treated).sum() / log.weight.sum()) if not log.treated.all() else 1.0
    )
    known = log.known.treated
    arm = expected = None
    if share < 1 and (known is None or known.min() < known.max()):
        arm, expected = _fit_assignment(log, log.treated.double(), Bernoulli, rng)
    elif share == 1 and doses is not None and not uniform_dose:
        arm, expected = _fit_assignment(log, log.dose, Family, rng)

    unlogged = log.options.new_zeros(len(log.options) - 1)
    policy = LoggingPolicy(share, arm, ChoiceFit(log.options[1:, 2:], unlogged), None, doses, None)
    policy = policy.assuming_uniform(log, options=True, doses=uniform_dose)
    exclusions = like.exclusions if like else None
    if like is None and arm is not None and share < 1:
        exclusions = Exclusions.learn(log, arm)
    knots = like.knots if like else KNOTS * (len(log) >= CURVED_ROWS)
    policy = replace(policy, uniform_option=uniform_option, exclusions=exclusions, knots=knots)
    if len(unlogged) == 1 and doses is None:
        return policy, policy.with_features(log, expected)
    treated = log[log.treated.nonzero()[:CHOICE_ROWS, 0]]
    traits, x = learn_traits(treated)
    policy = replace(policy, traits=traits)
    if len(unlogged) > 1 and not uniform_option:
        chosen, features = treated.option - 1, policy.option.features
        option = fit_choices(
            x, chosen, treated.weight, features, rng, like.option if like else None
        )
        policy = replace(policy, option=option)
    if doses is not None:
        policy = replace(policy, ranges=DoseRanges.learn(treated))
    if doses is not None and not uniform_dose:
        x = torch.cat([x, treated.options[treated.option, 2:]], 1)
        chosen, features = doses.bin_of(treated.dose), DosePropensity.describe(doses.points)
        dose = fit_choices(x, chosen, treated.weight, features, rng, like.dose if like else None)
        policy = replace(policy, dose=dose)
    return policy, policy.with_features(log, expected)


def fit_arms(log: Log, rng: np.random.Generator) -> LoggingPolicy:
    """Only who is treated at all, and any exclusions."""
    two_arms = replace(log.given(log.treated.long()), options=log.options[:2])
    return fit_logging_policy(two_arms, None, rng)[0]


def _fit_assignment(
    log: Log, target: Tensor, family: type[Family], rng: np.random.Generator
) -> tuple[Mixture, Tensor]:
    """Model the treatment, and predict each row with the weights refitted without its fold."""
    blind = replace(
        log.given(0), cluster=None, options=log.options[:1, :2], known=KnownPropensities()
    )
    if log.cluster is not None:
        blind = replace(blind, weight=log.weight / _design_effect(log, target))
    fit, fold = affine_and_rules(blind, target, family.of(target), rng), log.folds(FOLDS, rng)
    mixture = single(fit, family.of(target))
    parts = []
    for rows in (fold == k for k in fold.unique()):
        part = Likelihood.of(blind[rows], target[rows], mixture.family)
        value = jacobians.values(fit.program, fit.mean, part)
        parts.append((rows, *jacobians.expansion(fit.program, fit.mean, part, value, fit.noise)))
    gradient = sum(part[1] for part in parts) - fit.precision * fit.mean
    curvature = sum(part[2] for part in parts) + fit.precision.diag()
    expected = torch.empty_like(target)
    for rows, own_gradient, own_curvature in parts:
        mean = fit.mean + torch.linalg.solve(curvature - own_curvature, gradient - own_gradient)
        refit = replace(mixture, fits=(replace(fit, mean=mean),))
        expected[rows] = refit.predict(blind[rows].without_levels())
    return replace(mixture, members=()), expected


def _design_effect(log: Log, target: Tensor) -> float:
    """How many rows one cluster's assignments are worth: its size, if it is treated as a whole."""
    assert log.cluster is not None
    centred = target - target.mean()
    return max(
        1.0, float(torch.bincount(log.cluster, centred).square().sum() / centred.square().sum())
    )
