"""What the two estimators share: the fitted state, logged rows, stored summaries and saving."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from tqdm.auto import tqdm

from causal_ppl import storage
from causal_ppl.diagnostics.contrasts import Unavailable
from causal_ppl.frames import limits
from causal_ppl.frames.checks import check_log, no_overlap
from causal_ppl.frames.fingerprints import Fingerprint, match_rows, row_hashes
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.table import as_frame, listing
from causal_ppl.inference.ensemble.learning import Recipe
from causal_ppl.inference.estimation.nuisance import Learner, Models, Nuisance, cross_fit
from causal_ppl.models.families import choose_family
from causal_ppl.runtime import progress_bar, warn

T = TypeVar("T")


@dataclass(frozen=True)
class Rows:
    """A caller's table, which of its rows count, and those rows encoded."""

    frame: pd.DataFrame
    keep: np.ndarray
    log: Log
    offered: int  # how many rows counted before any were set aside as already seen

    @cached_property
    def hashes(self) -> np.ndarray:
        return row_hashes(self.log)

    def only(self, chosen: torch.Tensor) -> "Rows":
        keep = self.keep.copy()
        keep[self.keep] = chosen.cpu().numpy()
        return Rows(self.frame, keep, self.log[chosen], self.offered)


@dataclass(frozen=True)
class Fitted:
    """All that a fit learned. It holds no subject's row, and is what `save` writes."""

    schema: Schema
    learner: Learner
    models: Models
    fingerprint: Fingerprint
    seed: int
    row_count: int
    notes: tuple[str, ...]
    extra: Any = None  # the estimator's own part
    summaries: dict[Any, Any] = field(default_factory=dict)

    def probe(self) -> torch.Tensor:
        """Predictions for made-up subjects. They show whether a loaded model computes as it did."""
        x = torch.arange(8.0 * len(self.schema.covariates.features)).sin().reshape(8, -1)
        subjects = self.models.logging.with_features(self.schema.subjects(x).given(1, 0.3))
        return self.models.predict(subjects)


@dataclass(frozen=True)
class State:
    """The fitted model and, unless it was loaded, its rows and what has been derived from them."""

    fitted: Fitted
    rows: Rows | None = None
    derived: dict[str, Any] = field(default_factory=dict)


class Estimator(BaseEstimator):
    """The base of `NESTER` and `CTPM`."""

    random_state: int | None
    n_jobs: int | None
    device: str
    progress: bool
    _state: State

    def __sklearn_is_fitted__(self) -> bool:
        return "_state" in vars(self)

    @property
    def _fitted(self) -> Fitted:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        return self._state.fitted

    @property
    def _schema(self) -> Schema:
        return self._fitted.schema

    @property
    def notes_(self) -> tuple[str, ...]:
        """What the fit left out or had to limit, in sentences."""
        return self._fitted.notes

    @property
    def n_rows_(self) -> int:
        """How many rows the fit used."""
        return self._fitted.row_count

    def _seed(self) -> int:
        if self.random_state is not None and not (
            isinstance(self.random_state, Integral) and self.random_state >= 0
        ):
            raise ValueError(
                f"`random_state` must be None or an integer from 0, not {self.random_state!r}."
            )
        return int(np.random.default_rng(self.random_state).integers(2**62))

    @contextmanager
    def _working(self, label: str) -> Iterator[tqdm]:
        with progress_bar(f"{type(self).__name__}: {label}", self.progress) as bar, torch.no_grad():
            yield bar

    def _read_training(
        self, data: Any, roles: Roles, catalogue: Any = None
    ) -> tuple[Schema, Rows, list[str]]:
        if torch.device(self.device).type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={self.device!r}, but torch finds no GPU. Use device='cpu'.")
        frame = as_frame(data).copy(deep=False)
        keep, notes = roles.usable_rows(frame)
        kept = frame if keep.all() else frame[keep]
        schema = Schema.learn(kept, roles, catalogue)
        log = schema.encode(kept)
        check_log(log, schema)
        if schema.covariates.left_out:
            names = listing(schema.covariates.left_out, 20)
            notes.append(f"These covariates do not vary, and were left out: {names}.")
        return schema, Rows(frame, keep, log.to(self.device), len(log)), notes

    def _overlap_notes(self, schema: Schema, models: Models, log: Log) -> list[str]:
        logging = models.logging
        if not logging.has_control or "treated" in log.known:
            return []
        sample = log[:: max(1, len(log) // 100_000)]
        share = float(1 - torch.stack(logging.arm_support(sample)).all(0).double().mean())
        if share > 0.9 and logging.parents:
            apart = (
                sample.x[sample.treated].mean(0) - sample.x[~sample.treated].mean(0)
            ).abs() / sample.x.std(0)
            column = max(logging.parents, key=lambda parent: float(apart[parent]))
            raise no_overlap(schema.covariates.features[column].source, schema.roles.treatment)
        if share <= 0.01:
            return []
        note = (
            f"Overlap is poor for about {round(share * len(log)):,} of {len(log):,} rows "
            f"({share:.0%}), which are almost never seen in one arm. Their propensities are "
            "clipped, and their effects rest on the outcome model. See overlap(); for an average "
            "effect consider target='overlap' or target='treated'."
        )
        warn(note)
        return [note]

    def _keep(self, fitted: Fitted, rows: Rows, **derived: Any) -> Self:
        """One assignment, so that a failed fit leaves the earlier one whole."""
        self._state = State(fitted, rows, derived)
        return self

    def _without_rows(self) -> Self:
        """A light copy, to send to other processes."""
        light = copy.copy(self)
        light._state = State(self._fitted)
        return light

    def _derived(self, name: str, compute: Callable[[], T]) -> T:
        if name not in self._state.derived:
            self._state.derived[name] = compute()
        return self._state.derived[name]

    def _summary(self, data: Any, key: tuple, compute: Callable[[], T]) -> T:
        """A result about the fitted rows is computed once, and is saved with the model."""
        if data is not None:
            return compute()
        summaries = self._fitted.summaries
        if key not in summaries:
            summaries[key] = compute()
        return copy.deepcopy(summaries[key])

    def _rows(self, data: Any) -> Rows:
        """The fitted rows, or the given ones."""
        schema = self._schema
        if data is None:
            if self._state.rows is None:
                raise Unavailable(
                    "A loaded model holds no rows, and this result was not stored with it. Pass "
                    "`data=` with logged rows that the model was not fitted on."
                )
            return self._state.rows
        frame = as_frame(data)
        keep, _ = schema.roles.usable_rows(frame)
        if keep.sum() < 2:
            raise ValueError(f"`data` has {keep.sum()} usable rows, too few for an estimate.")
        log = schema.encode(frame if keep.all() else frame[keep])
        return Rows(frame, keep, log.to(self.device), len(log))

    def encode(self, data: Any = None) -> Log:
        """Logged rows as the tensors that `model_` takes; by default the fitted ones."""
        return self._fitted.models.logging.with_features(self._rows(data).log)

    def _among_fitted(self, rows: Rows) -> torch.Tensor | None:
        """Each row's place among the fitted rows (-1 if new), or None if all are new."""
        if rows is self._state.rows:
            return torch.arange(len(rows.log), device=self.device)
        if not self._fitted.fingerprint.recognises(rows.hashes):
            return None
        if self._state.rows is None:
            raise ValueError(
                "These rows include ones that the model was fitted on, and a loaded model cannot "
                "score those out of fold. Pass new rows, or leave `data` out for the stored result."
            )
        return torch.from_numpy(match_rows(rows.hashes, self._state.rows.hashes)).to(self.device)

    def _cross_fitted(self) -> Nuisance:
        fitted, log = self._fitted, self._rows(None).log
        with self._working("cross-fitting") as bar:
            return cross_fit(log, fitted.learner, fitted.models, fitted.seed + 1, self.n_jobs, bar)

    def _nuisance(self, rows: Rows) -> Nuisance:
        """All the rows, each with models whose weights were fitted without it."""
        place = self._among_fitted(rows)
        if place is None:
            return Nuisance.of(rows.log, self._fitted.models)
        crossed = self._derived("cross_fit", self._cross_fitted)
        if rows is self._state.rows:
            return crossed
        fold = crossed.fold[place].where(place >= 0, len(crossed.models))
        return Nuisance(rows.log, fold, (*crossed.models, self._fitted.models))

    def _pilot(self) -> tuple[torch.Tensor, Any]:
        """Which fitted rows are held out, and the same procedure's result on the others."""
        raise NotImplementedError

    def _held_out(self, data: Any) -> tuple[Rows, Any | None]:
        """Rows that no search has seen, and the pilot fit that goes with them if they are old."""
        rows = self._rows(data)
        place = self._among_fitted(rows)
        if place is None:
            return rows, None
        if (place < 0).any():
            raise ValueError(
                f"{int((place >= 0).sum()):,} of these {len(place):,} rows were used in the fit, "
                "so they are not held out. Pass new rows only, or leave `data` out."
            )
        held, pilot = self._derived("pilot", self._pilot)
        if held[place].sum() < 2:
            raise ValueError(
                "These rows were all used in the fit. Pass new rows, or leave `data` out."
            )
        return rows.only(held[place]), pilot

    def _yardstick(self, log: Log) -> Nuisance:
        """Models cross-fitted on these rows alone, whatever this estimator's settings are."""
        if len(log) < 2 * limits.MIN_ROWS:
            raise ValueError(
                f"`score` needs {2 * limits.MIN_ROWS} held-out rows, and has {len(log)}."
            )
        learner = self._fitted.learner
        families = tuple(choose_family(y, "auto", None).of(y) for y in log.y.T)
        plain = replace(learner, recipe=Recipe(are_arms=learner.recipe.are_arms), families=families)
        with self._working("scoring") as bar:
            return cross_fit(log, plain, None, 0, self.n_jobs, bar)

    def _store_summaries(self) -> None:
        """Compute the results that a loaded model should still give."""
        raise NotImplementedError

    def save(self, path: str | os.PathLike) -> None:
        """Write the model and its summaries to one file, with no pickle and no subject's row."""
        fitted = self._fitted
        if self._state.rows is not None:
            self._store_summaries()
        # A user's subclass is saved as the estimator that it extends.
        kind: Any = next(c for c in type(self).__mro__ if c.__module__.startswith("causal_ppl."))
        settings = {name: getattr(self, name) for name in kind._get_param_names()}
        storage.write((kind.__name__, settings | {"device": "cpu"}, fitted, fitted.probe()), path)
