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
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.treatments import Action
from causal_ppl.inference.assignment.propensities import LoggingPolicy, fit_logging_policy
from causal_ppl.inference.ensemble.learning import Recipe, synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.rare_events import RareEvents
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
    return Nuisance(log, fold, tuple(run_all(_refit, tasks, n_jobs, bar)))


def _refit(learner: Learner, log: Log, rows: Tensor, seed: int) -> Models:
    return learner.fit(replace(log[rows], propensity=None), seed)[0]
