"""A fitted model with its rows, and how a question gets rows that the model has not seen."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.diagnostics.contrasts import Unavailable
from causal_ppl.frames import limits
from causal_ppl.frames.blocks import Blocks
from causal_ppl.frames.fingerprints import match_rows
from causal_ppl.frames.known import is_uniform
from causal_ppl.frames.log import Log
from causal_ppl.frames.rows import Rows, UsableRows
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.table import as_table
from causal_ppl.inference.assignment.contradictions import arm_gap, refuse_contradicted
from causal_ppl.inference.assignment.propensities import LoggingPolicy, fit_arms
from causal_ppl.inference.estimation.complier_models import ComplierLearner
from causal_ppl.inference.estimation.cross_fitting import SPLITS, cross_fit, refit_count
from causal_ppl.inference.estimation.learner import Learner
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.fitted import Fitted
from causal_ppl.runtime import progress_bar, warn


@dataclass(frozen=True)
class Split[F: Fitted]:
    """Which fitted rows are held out, and the same procedure's result on the others."""

    held: Tensor
    fitted: F


@dataclass
class Training[F: Fitted]:
    """The fitted rows, which are never saved, and the refits on them that were needed so far."""

    rows: Rows
    learner: Learner  # what cross-fitting repeats
    propensity: Tensor | None = None  # the out-of-fold columns that the outcome models saw
    splits: int = SPLITS
    holdout: Split[F] | None = None  # for tests, where the refits cannot serve
    cross_fitted: Nuisance | None = None
    blocks: Blocks | None = None  # of a Dask frame, whose first block `rows` is

    def refits(self, seed: int, n_jobs: int | None, bar: tqdm | None) -> Nuisance:
        """The rows with their out-of-sample models, which are fitted when first needed."""
        if self.cross_fitted is None:
            log = self.rows.log
            self.cross_fitted = cross_fit(log, self.learner, seed + 1, n_jobs, bar, self.splits)
        return self.cross_fitted


@dataclass(frozen=True)
class Analysis[F: Fitted]:
    """Everything that a question about a fit can draw on. A loaded model has no `training`."""

    fitted: F
    training: Training[F] | None = None
    device: str = "cpu"  # where the fit is, whatever the estimator's setting has become
    n_jobs: int | None = None
    progress: bool = False
    # What the parts of one answer share. Each call of a method gets a new `Analysis`.
    kept: dict[str, Any] = field(default_factory=dict, init=False)

    @property
    def schema(self) -> Schema:
        return self.fitted.schema

    def bar(self, label: str, total: int, unit: str = "fit") -> tqdm:
        return progress_bar(label, self.progress, total, unit)

    def without_rows(self) -> Self:
        """A light copy, to send to other processes."""
        return replace(self, training=None)

    def logged_under(self, **propensities: Any) -> Self:
        """This analysis, for rows that were logged under other known chances."""
        schema = replace(self.schema, roles=replace(self.schema.roles, **propensities))
        return replace(self, fitted=replace(self.fitted, schema=schema))

    def summary[T](self, data: Any, key: tuple | None, compute: Callable[[], T]) -> T:
        """A result about the fitted rows is computed once, and is saved with the model."""
        if data is not None or key is None:
            return compute()
        summaries = self.fitted.summaries
        if key not in summaries:
            summaries[key] = compute()
        return copy.deepcopy(summaries[key])

    @property
    def trained(self) -> Training[F]:
        if self.training is None:
            raise Unavailable(
                "A loaded model holds no rows, and this result was not stored with it. Pass "
                "`data=` with logged rows that the model was not fitted on."
            )
        return self.training

    def rows(self, data: Any) -> Rows:
        """The fitted rows, or the given ones."""
        if data is None:
            return self.trained.rows
        if isinstance(data, Rows):
            return data
        usable = UsableRows.of(as_table(data), self.schema.roles)
        if len(usable.frame) < 2:
            raise ValueError(
                f"`data` has {len(usable.frame)} usable rows, too few for an estimate."
            )
        rows = Rows.of(usable, self.schema)
        remedy = (
            "If these rows were logged under other chances than the fitted ones, pass theirs to "
            "`evaluate`, or fit with a column of chances that each log has."
        )
        shares = self._as_given(self.fitted.models.logging, rows.log).option.shares
        refuse_contradicted(rows.log, self.schema, shares, remedy)
        return replace(rows, log=rows.log.to(self.device))

    def _as_given(self, logging: LoggingPolicy, log: Log) -> LoggingPolicy:
        roles = self.schema.roles
        given = map(is_uniform, (roles.candidate_propensity, roles.dose_propensity))
        return logging.assuming_uniform(log, *given)

    def _among_fitted(self, rows: Rows) -> Tensor | None:
        """Each row's place among the fitted rows (-1 if new), or None if all are new."""
        if self.training is not None and rows is self.training.rows:
            return torch.arange(len(rows.log), device=self.device)
        if not self.fitted.fingerprint.recognises(rows.hashes, rows.total_hash):
            return None
        if self.training is None:
            raise ValueError(
                "These rows include ones that the model was fitted on, and a loaded model cannot "
                "score those out of fold. Pass new rows, or leave `data` out for the stored result."
            )
        return torch.from_numpy(match_rows(rows.hashes, self.training.rows.hashes)).to(self.device)

    def nuisance(self, rows: Rows) -> Nuisance:
        """All the rows, each with models whose weights were fitted without it."""
        place = self._among_fitted(rows)
        if place is None:
            return self.unseen_by(self.fitted, rows.log)
        crossed = self._refits()
        if rows is self.trained.rows:
            return crossed
        fold = crossed.fold[place].where(place[:, None] >= 0, len(crossed.models))
        return Nuisance(rows.log, fold, (*crossed.models, self.fitted.models))

    def comparable(self, rows: Rows) -> Nuisance:
        """For averages, which leave out the rows whose arm was certain."""
        return self.nuisance(rows).comparable()

    def _refits(self) -> Nuisance:
        count = refit_count(len(self.trained.rows.log), self.trained.splits)
        with self.bar("cross-fitting", count) as bar:
            return self.trained.refits(self.fitted.seed, self.n_jobs, bar)

    def in_region(self, x: Tensor) -> Tensor | bool:
        region = self.fitted.region
        return True if region is None else region.holds(x)

    def unseen_by(self, fitted: F, log: Log) -> Nuisance:
        """Rows that this fit never saw, with its models, unless they were assigned otherwise."""
        logging = self._as_given(fitted.models.logging, log)
        is_learned = logging.has_control and log.known.treated is None
        smaller_arm = min(int(log.treated.sum()), int((~log.treated).sum()))
        can_refit = fitted is self.fitted and is_learned and smaller_arm >= limits.MIN_ROWS
        if can_refit and (gap := arm_gap(log, self.schema, logging.treated(log))):
            warn(
                f"These rows were not assigned as the fitted ones were: {gap}. They are scored by "
                "models that are cross-fitted on them alone."
            )
            return self.reference(log)
        return Nuisance.of(log, replace(fitted.models, logging=logging))

    def held_out(self, rows: Rows) -> list[tuple[Rows, F]]:
        """Sets of these rows that no search has seen, each with the fit that did not."""
        place = self._among_fitted(rows)
        if place is None:
            return [(rows, self.fitted)]
        if (place < 0).any():
            raise ValueError(
                f"{int((place >= 0).sum()):,} of these {len(place):,} rows were used in the fit, "
                "so they are not held out. Pass new rows only, or leave `data` out."
            )
        splits = [split for split in self._splits() if split.held[place].sum() >= 2]
        if not splits:
            raise ValueError(
                "These rows were all used in the fit. Pass new rows, or leave `data` out."
            )
        return [(rows.only(split.held[place]), split.fitted) for split in splits]

    def _splits(self) -> list[Split[F]]:
        if self.trained.holdout is not None:
            return [self.trained.holdout]
        refits = self._refits()
        return [
            Split((refits.fold == k).any(1), replace(self.fitted, models=models))
            for k, models in enumerate(refits.models)
        ]

    def reference(self, log: Log) -> Nuisance:
        """Models cross-fitted on these rows alone, whatever the estimator's settings are."""
        if len(log) < 2 * limits.MIN_ROWS:
            raise ValueError(
                f"`score` needs {2 * limits.MIN_ROWS} held-out rows, and has {len(log)}."
            )
        with self.bar("cross-fitting", 2) as bar:
            whole = fit_arms(log, np.random.default_rng(0))
            kind = ComplierLearner if self.schema.roles.take_up else Learner
            learner = replace(kind.default(self.schema, log), whole=whole)
            return cross_fit(log, learner, 0, self.n_jobs, bar, 1)
