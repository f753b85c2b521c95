"""The outcome and logging models together, and their refits on halves of the rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.known import is_uniform
from causal_ppl.frames.limits import MAX_ARMS
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.treatments import Action
from causal_ppl.inference.assignment.balancing import Balancer, has_many_columns
from causal_ppl.inference.assignment.propensities import LoggingPolicy, fit_logging_policy
from causal_ppl.inference.ensemble.learning import Recipe, synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.rare_events import RareEvents
from causal_ppl.inference.estimation.user_models import UserFits, UserModels, best_shares
from causal_ppl.inference.search import level_screening
from causal_ppl.inference.search.level_screening import Term
from causal_ppl.models.families import Family, choose_family
from causal_ppl.models.grammar import Grammar
from causal_ppl.runtime import draw_seed, run_all

# How many times the rows are cut in two. With many rows, halves differ little, and cost much.
SPLITS, FEWER_SPLITS, MANY_ROWS = 3, 2, 50_000


@dataclass(frozen=True)
class Models:
    """How the log chose its actions, and a model of each outcome."""

    logging: LoggingPolicy
    outcomes: tuple[Mixture, ...]
    users: UserFits | None = None  # never saved

    def predict(self, log: Log) -> Tensor:
        """Expected outcomes, shaped (rows, outcomes), for a log with its propensity columns."""
        return torch.stack([mixture.predict(log) for mixture in self.outcomes], 1)

    def stacked(self, log: Log) -> Tensor:
        """The same, blended with any model of the user's. It serves the doubly robust scores."""
        ours = self.predict(log)
        return ours if self.users is None else self.users.outcomes(log, ours)

    def with_shares(self, shares: tuple[Tensor, float]) -> "Models":
        assert self.users is not None
        users = replace(self.users, shares=shares)
        return Models(replace(self.logging, blend=users.treated), self.outcomes, users)

    def stacked_like(self, other: "Models") -> "Models":
        return self if other.users is None else self.with_shares(other.users.shares)

    def effect(self, log: Log, action: Action, baseline: Action) -> Tensor:
        log = self.logging.with_features(log)
        return self.predict(log.given(*action)) - self.predict(log.given(*baseline))


@dataclass(frozen=True)
class Learner:
    """The procedure that turns any rows of one log into `Models`."""

    recipe: Recipe
    families: tuple[Family, ...]
    doses: Doses | None
    uniform_option: bool = False
    uniform_dose: bool = False
    whole: LoggingPolicy | None = None  # of the log that these rows are part of
    users: UserModels | None = None

    @classmethod
    def default(cls, schema: Schema, log: Log) -> "Learner":
        """The default search, with each outcome's own family."""
        return cls(
            Recipe(Grammar(without=("wide",)), are_arms=schema.actions.candidate is None),
            tuple(choose_family(y, "auto", None).of(y) for y in log.y.T),
            schema.actions.doses,
            is_uniform(schema.roles.candidate_propensity),
            is_uniform(schema.roles.dose_propensity),
        )

    def fit(
        self, log: Log, seed: int, like: Models | None = None, **how: Any
    ) -> tuple[Models, Log]:
        """The models, and the log with the out-of-fold propensity columns that they saw."""
        rng = np.random.default_rng(seed)
        logging, log = self.logging(log, rng)
        return Models(logging, self.outcomes(log, logging, rng, like, **how)), log

    def with_users(self, models: Models, log: Log, seed: int) -> Models:
        """The models with the user's beside them, fitted on the same rows and still unweighted."""
        if self.users is None:
            return models
        return replace(models, users=self.users.fit(log, len(self.families), seed))

    def logging(self, log: Log, rng: np.random.Generator) -> tuple[LoggingPolicy, Log]:
        uniform = self.uniform_option, self.uniform_dose
        return fit_logging_policy(log, self.doses, rng, *uniform, self.whole)

    def outcomes(
        self,
        log: Log,
        logging: LoggingPolicy,
        rng: np.random.Generator,
        like: Models | None = None,
        **how: Any,
    ) -> tuple[Mixture, ...]:
        return tuple(
            synthesise(
                log,
                log.y[:, k].contiguous(),
                family,
                self.recipe,
                rng,
                parents=logging.parents,
                like=like.outcomes[k] if like else None,
                **how,
            )
            for k, family in enumerate(self.families)
        )


@dataclass(frozen=True)
class Nuisance:
    """Rows, each with the mean of the models that were trained without it."""

    log: Log
    fold: Tensor  # (rows, splits): which of the models those are
    models: tuple[Models, ...]

    @classmethod
    def of(cls, log: Log, models: Models) -> "Nuisance":
        return cls(log, torch.zeros_like(log.option)[:, None], (models,))

    @cached_property
    def _parts(self) -> list[tuple[Models, Tensor, Log]]:
        places = [
            (models, (self.fold == k).any(1).nonzero()[:, 0])
            for k, models in enumerate(self.models)
        ]
        return [
            (models, rows, models.logging.with_features(self.log[rows]))
            for models, rows in places
            if len(rows)
        ]

    def each(self, compute: Callable[[Models, Log, Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """Apply `compute(models, their rows, the rows' positions)`, and average for each row."""
        results: list[Tensor] = []
        counts = torch.zeros_like(self.log.weight)
        for models, rows, log in self._parts:
            parts = [part.double() for part in compute(models, log, rows)]
            results = results or [part.new_zeros(len(self.log), *part.shape[1:]) for part in parts]
            counts[rows] += 1
            for result, part in zip(results, parts, strict=True):
                result[rows] += part
        return [(result.t() / counts).t() for result in results]

    @cached_property
    def residual(self) -> Tensor:
        return self.each(lambda models, log, _: [log.y - models.stacked(log)])[0]

    @cached_property
    def rare_events(self) -> RareEvents:
        return RareEvents.of(self.log.y, [mixture.family for mixture in self.models[0].outcomes])

    @cached_property
    def noise(self) -> Tensor:
        """The size of each outcome's residuals."""
        return (self.log.weight @ self.residual**2 / self.log.weight.sum()).sqrt().clamp(min=1e-300)

    def gains(self, predicted: Tensor) -> Tensor:
        """Predictions less those for one fixed action, in units of the noise."""
        return (predicted - self._reference) / self.noise

    @cached_property
    def _reference(self) -> Tensor:
        option = int(not self.models[0].logging.has_control)
        return self.each(lambda models, log, _: [models.stacked(log.given(option))])[0]

    @cached_property
    def is_randomised(self) -> bool:
        """Whether the chance of each part of the action is known."""
        known, logging = self.log.known, self.models[0].logging
        option = known.options is not None or known.option is not None or logging.uniform_option
        return (
            (known.treated is not None or not logging.has_control)
            and (option or len(self.log.options) <= 2)
            and (known.dose is not None or logging.uniform_dose or logging.doses is None)
        )

    @cached_property
    def confounding_levels(self) -> list[Term]:
        """The groupings that some model needed or left in its residuals, and any mixed clusters."""
        log = self.log
        if self.is_randomised or not log.groupings:
            return []
        mixtures = [m for part in self.models for m in (part.logging.arm, *part.outcomes) if m]
        terms = [term for m in mixtures for term in Term.all_in(m.fits[0].program, log)]
        for error in self.residual.T if self.models[0].outcomes else ():
            terms += level_screening.clustered(level_screening.single_terms(log), log, error)
        terms = [Term(t.groupings) for t in terms if t not in level_screening.cluster_terms(log)]
        if level_screening.confounds_within(log):
            terms.append(Term(()))
        return list(dict.fromkeys(terms))

    @property
    def needs_balancing(self) -> bool:
        """Whether inverse propensities fall short even where the planned action was logged."""
        is_wide = has_many_columns(self.log) and not self.is_randomised
        return is_wide or bool(self.confounding_levels)

    @cached_property
    def balancer(self) -> Balancer:
        log, doses = self.log, self.models[0].logging.doses
        evenness = torch.ones_like(log.weight)
        if doses is not None or len(log.options) > MAX_ARMS:
            evenness = self.each(lambda models, part, _: [models.logging.evenness(part)])[0]
        residual = gains = log.y[:, :0]
        if self.models[0].outcomes:
            residual, gains = self.residual / self.noise, self.gains(log.y - self.residual)
        evenness = evenness * self.had_a_chance
        return Balancer(log, doses, self.confounding_levels, evenness, residual, gains)

    @cached_property
    def wobble(self) -> Tensor:
        """How the cross-fitted intercepts differ between the rows of one level.

        Each fold's table mirrors the other fold's actions, so this would pass for an effect.
        """
        if not self.confounding_levels or len(self.models) == 1:
            return torch.zeros_like(self.log.y)
        return torch.stack([self.balancer.purged(part) for part in self.each(_intercepts)[0].T], 1)

    def only(self, rows: Tensor) -> "Nuisance":
        return Nuisance(self.log[rows], self.fold[rows], self.models)

    @cached_property
    def had_a_chance(self) -> Tensor:
        return self.models[0].logging.had_a_chance(self.log)

    def comparable(self) -> "Nuisance":
        """With no weight on the rows whose arm was certain, of which the log can show nothing."""
        if self.had_a_chance.all():
            return self
        return replace(self, log=replace(self.log, weight=self.log.weight * self.had_a_chance))

    def probability(self, option: Tensor | int) -> tuple[Tensor, Tensor]:
        """P(option) for each row, as it is and as clipped."""
        wanted = self.log.given(option).option
        raw, clipped = self.each(
            lambda models, log, rows: models.logging.probability(log, wanted[rows])
        )
        return raw, clipped


def _intercepts(models: Models, log: Log, _: Tensor) -> list[Tensor]:
    """What levels add to each outcome under one fixed action."""
    log = log.given(int(not models.logging.has_control))
    return [models.predict(log) - models.predict(log.without_levels())]


def cross_fit(
    log: Log,
    learner: Learner,
    seed: int,
    n_jobs: int | None,
    bar: tqdm | None,
    splits: int = SPLITS,
) -> Nuisance:
    """Cut the rows in two, several times, and repeat the whole procedure on each half."""
    rng = np.random.default_rng(seed)
    splits = min(splits, FEWER_SPLITS) if len(log) > MANY_ROWS else splits
    fold = torch.stack([log.folds(2, rng) + 2 * split for split in range(splits)], 1)
    tasks = [(learner, log, fold[:, k // 2] != k, draw_seed(rng)) for k in range(2 * splits)]
    return stack(Nuisance(log, fold, tuple(run_all(_refit, tasks, n_jobs, bar))))


def _refit(learner: Learner, log: Log, rows: Tensor, seed: int) -> Models:
    part = replace(log[rows], propensity=None)
    return learner.with_users(learner.fit(part, seed)[0], part, seed)


def stack(nuisance: Nuisance) -> Nuisance:
    """Give the user's models the shares that predict these unseen rows best."""
    if nuisance.models[0].users is None:
        return nuisance

    def predictions(models: Models, log: Log, _: Tensor) -> list[Tensor]:
        assert models.users is not None
        outcomes = models.predict(log) if models.outcomes else log.y[:, :0]
        chance, alone = models.logging.treated(log), models.users.alone()
        return [outcomes, alone.outcomes(log, outcomes), chance, alone.treated(log, chance)]

    shares = best_shares(nuisance.log, *nuisance.each(predictions))
    return replace(nuisance, models=tuple(m.with_shares(shares) for m in nuisance.models))
