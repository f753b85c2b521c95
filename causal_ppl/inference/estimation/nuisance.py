"""The outcome and logging models together, cross-fitted, and their doubly robust scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment.dose_weights import bandwidth, dose_weights
from causal_ppl.inference.assignment.propensities import LoggingPolicy, fit_logging_policy
from causal_ppl.inference.ensemble.learning import Recipe, synthesise
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.models.families import Family
from causal_ppl.runtime import chunks, draw_seed, run_all

FOLDS, LARGE_FOLDS, LARGE_ROWS = 5, 2, 20_000


@dataclass(frozen=True)
class Models:
    """How the log chose its actions, and a model of each outcome."""

    logging: LoggingPolicy
    outcomes: tuple[Mixture, ...]

    def predict(self, log: Log) -> Tensor:
        """Expected outcomes, shaped (rows, outcomes), for a log with its propensity columns."""
        return torch.stack([mixture.predict(log) for mixture in self.outcomes], 1)


@dataclass(frozen=True)
class Learner:
    """The procedure that turns any rows of one log into `Models`."""

    recipe: Recipe
    families: tuple[Family, ...]
    doses: Doses | None
    uniform_option: bool = False
    uniform_dose: bool = False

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
                y,
                family,
                self.recipe,
                rng,
                parents=logging.parents,
                like=like.outcomes[k] if like else None,
                **how,
            )
            for k, (y, family) in enumerate(zip(log.y.T.contiguous(), self.families, strict=True))
        )


@dataclass(frozen=True)
class Scores:
    """Per row, for one plan: `model + weight * residual` is unbiased for the outcome under it."""

    model: Tensor  # (rows, outcomes)
    weight: Tensor
    residual: Tensor  # (rows, outcomes)
    reach: Tensor  # the mean of `weight` given the covariates; below 1 where it is clipped
    doubt: Tensor  # (rows, outcomes): the model's error that clipping leaves uncorrected

    @property
    def value(self) -> Tensor:
        return self.model + self.weight[:, None] * self.residual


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

    def probability(self, option: Tensor | int) -> tuple[Tensor, Tensor]:
        """P(option) for each row, as it is and as clipped."""
        wanted = self.log.given(option).option
        raw, clipped = self.each(
            lambda models, log, rows: models.logging.probability(log, wanted[rows])
        )
        return raw, clipped

    def scores(self, option: Tensor | int, dose: Tensor | float = 0.0) -> Scores:
        """Doubly robust scores of giving each row this option and dose."""
        plan = self.log.given(option, dose)
        raw, clipped = self.probability(plan.option)
        width = bandwidth(int(self.log.treated.sum()))

        def of_fold(models: Models, log: Log, rows: Tensor) -> list[Tensor]:
            planned, logging = log.given(plan.option[rows], plan.dose[rows]), models.logging
            ever = torch.cat([log.weight.new_ones(1), logging.option.shares.to(log.weight)]) > 1e-9
            weight = (log.option == planned.option) / clipped[rows]
            reach = ever[planned.option] * raw[rows] / clipped[rows]
            if logging.doses is not None and planned.treated.any():
                dosed = [
                    _dosed(logging, log[part], planned[part], width)
                    for part in chunks(len(log), 200)
                ]
                weight = weight * torch.cat([pair[0] for pair in dosed])
                reach = reach * torch.cat([pair[1] for pair in dosed])
            doubt, far = torch.zeros_like(log.y), reach < 0.95
            if far.any():
                spreads = [mixture.moments(planned[far])[1].sqrt() for mixture in models.outcomes]
                doubt[far] = (1 - reach[far, None]) * torch.stack(spreads, 1)
            return [models.predict(planned), weight, reach, doubt]

        model, weight, reach, doubt = self.each(of_fold)
        return Scores(model, weight, self.residual, reach, doubt)


def _dosed(logging: LoggingPolicy, log: Log, planned: Log, width: float) -> tuple[Tensor, Tensor]:
    assert logging.doses is not None
    cells = logging.cells(log.x.double(), log.options[planned.option])
    known = log.known.get("dose")
    if known is None and logging.uniform_dose and not logging.doses.discrete:
        size = (logging.doses.upper - logging.doses.lower) * logging.doses.feature.scale
        known = (cells[0] / size.where(size > 0, 1.0).to(cells))[logging.doses.cell(log.dose)]
    weight, reach = dose_weights(logging.doses, cells, log.dose, planned.dose, known, width)
    return weight.where(planned.treated, 1.0), reach.where(planned.treated, 1.0)


def cross_fit(
    log: Log, learner: Learner, like: Models | None, seed: int, n_jobs: int | None, bar: tqdm | None
) -> Nuisance:
    """Refit everything without each fold. Only the kind of skeleton is taken from `like`."""
    rng = np.random.default_rng(seed)
    fold = log.folds(FOLDS if len(log) <= LARGE_ROWS else LARGE_FOLDS, rng)
    tasks = [(learner, log[fold != k], draw_seed(rng), like) for k in range(int(fold.max()) + 1)]
    return Nuisance(log, fold, tuple(run_all(_fit_fold, tasks, n_jobs, bar)))


def _fit_fold(learner: Learner, log: Log, seed: int, like: Models | None) -> Models:
    return learner.fit(replace(log, propensity=None), seed, like, effort="quick")[0]
