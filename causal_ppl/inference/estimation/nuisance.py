"""The outcome and logging models together, and cross-fitting them."""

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
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.treatments import Action
from causal_ppl.inference.assignment.propensities import LoggingPolicy, fit_logging_policy
from causal_ppl.inference.ensemble.learning import Recipe, synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.rare_events import RareEvents
from causal_ppl.models.families import Family, choose_family
from causal_ppl.runtime import draw_seed, run_all

FOLDS, LARGE_FOLDS, LARGE_ROWS = 5, 2, 20_000


@dataclass(frozen=True)
class Models:
    """How the log chose its actions, and a model of each outcome."""

    logging: LoggingPolicy
    outcomes: tuple[Mixture, ...]

    def predict(self, log: Log) -> Tensor:
        """Expected outcomes, shaped (rows, outcomes), for a log with its propensity columns."""
        return torch.stack([mixture.predict(log) for mixture in self.outcomes], 1)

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

    @classmethod
    def default(cls, schema: Schema, log: Log) -> "Learner":
        """The default search, with each outcome's own family."""
        return cls(
            Recipe(are_arms=schema.actions.candidate is None),
            tuple(choose_family(y, "auto", None).of(y) for y in log.y.T),
            schema.actions.doses,
            is_uniform(schema.roles.candidate_propensity),
            is_uniform(schema.roles.dose_propensity),
        )

    def fit(
        self,
        log: Log,
        seed: int,
        like: Models | None = None,
        effort: str = "full",
        n_jobs: int | None = None,
        bar: tqdm | None = None,
    ) -> tuple[Models, Log]:
        """The models, and the log with the out-of-fold propensity columns that they saw."""
        rng = np.random.default_rng(seed)
        logging, log = self.logging(log, rng)
        outcomes = self.outcomes(log, logging, rng, like, effort=effort, n_jobs=n_jobs, bar=bar)
        return Models(logging, outcomes), log

    def logging(self, log: Log, rng: np.random.Generator) -> tuple[LoggingPolicy, Log]:
        return fit_logging_policy(log, self.doses, rng, self.uniform_option, self.uniform_dose)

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
    """Rows, each with models that were trained without it: row i has `models[fold[i]]`."""

    log: Log
    fold: Tensor
    models: tuple[Models, ...]

    @classmethod
    def of(cls, log: Log, models: Models) -> "Nuisance":
        return cls(log, torch.zeros_like(log.option), (models,))

    @cached_property
    def _parts(self) -> list[tuple[Models, Tensor, Log]]:
        places = [
            (models, (self.fold == k).nonzero()[:, 0]) for k, models in enumerate(self.models)
        ]
        return [
            (models, rows, models.logging.with_features(self.log[rows]))
            for models, rows in places
            if len(rows)
        ]

    def each(self, compute: Callable[[Models, Log, Tensor], Sequence[Tensor]]) -> list[Tensor]:
        """Apply `compute(models, their rows, the rows' positions)`, and restore the order."""
        results: list[Tensor] = []
        for models, rows, log in self._parts:
            parts = compute(models, log, rows)
            results = results or [part.new_empty(len(self.log), *part.shape[1:]) for part in parts]
            for result, part in zip(results, parts, strict=True):
                result[rows] = part
        return results

    @cached_property
    def residual(self) -> Tensor:
        return self.each(lambda models, log, _: [log.y - models.predict(log)])[0]

    @cached_property
    def rare_events(self) -> RareEvents:
        return RareEvents.of(self.log.y, [mixture.family for mixture in self.models[0].outcomes])

    def only(self, rows: Tensor) -> "Nuisance":
        return Nuisance(self.log[rows], self.fold[rows], self.models)

    def probability(self, option: Tensor | int) -> tuple[Tensor, Tensor]:
        """P(option) for each row, as it is and as clipped."""
        wanted = self.log.given(option).option
        raw, clipped = self.each(
            lambda models, log, rows: models.logging.probability(log, wanted[rows])
        )
        return raw, clipped


def cross_fit(
    log: Log, learner: Learner, like: Models | None, seed: int, n_jobs: int | None, bar: tqdm | None
) -> Nuisance:
    """Refit everything without each fold. Only the kind of base model is taken from `like`."""
    rng = np.random.default_rng(seed)
    fold = log.folds(FOLDS if len(log) <= LARGE_ROWS else LARGE_FOLDS, rng)
    tasks = [(learner, log[fold != k], draw_seed(rng), like) for k in range(int(fold.max()) + 1)]
    return Nuisance(log, fold, tuple(run_all(_fit_fold, tasks, n_jobs, bar)))


def _fit_fold(learner: Learner, log: Log, seed: int, like: Models | None) -> Models:
    return learner.fit(replace(log, propensity=None), seed, like, effort="quick")[0]
