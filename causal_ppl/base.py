"""What the two estimators share: reading the table, holding the fit, and saving it."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from numbers import Integral
from typing import Any, ClassVar, Concatenate

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from causal_ppl import storage
from causal_ppl.frames.blocks import Blocks, is_lazy
from causal_ppl.frames.checks import check_log
from causal_ppl.frames.rows import Rows, UsableRows
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.table import Table, as_table, require_choice, snapshot
from causal_ppl.inference.assignment.contradictions import refuse_contradicted
from causal_ppl.queries import checks
from causal_ppl.queries.analysis import Analysis
from causal_ppl.reporting import pages
from causal_ppl.runtime import default_modes


def method[**P, T](
    query: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Estimator, P], T]:
    """A function of `causal_ppl.queries` as a method of a fitted estimator."""

    @wraps(query)
    def bound(self: Estimator, /, *args: P.args, **kwargs: P.kwargs) -> T:
        with default_modes():
            return query(self._analysis, *args, **kwargs)

    return bound


class Estimator(BaseEstimator):
    """The base of `NESTER` and `CTPM`."""

    missing: str
    random_state: int | None
    n_jobs: int | None
    device: str
    progress: bool
    _fit: Analysis  # set in one assignment, so that a failed fit leaves the earlier one whole
    _tag: ClassVar[str]  # in saved files, where a user's subclass is the estimator that it extends
    _card: Callable[..., str]
    _store_summaries: Callable[..., None]

    notes_ = property(method(checks.notes))
    n_rows_ = property(method(checks.n_rows))
    encode = method(checks.encode)
    overlap = method(checks.overlap)
    balance = method(checks.balance)

    def __sklearn_is_fitted__(self) -> bool:
        return "_fit" in vars(self)

    @property
    def _analysis(self) -> Analysis:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call `fit` first.")
        return replace(self._fit, n_jobs=self.n_jobs, progress=self.progress)

    def _seed(self) -> int:
        if self.random_state is not None and not (
            isinstance(self.random_state, Integral) and self.random_state >= 0
        ):
            raise ValueError(
                f"`random_state` must be None or an integer from 0, not {self.random_state!r}."
            )
        return int(np.random.default_rng(self.random_state).integers(2**62))

    def _missing_at_random(self) -> bool:
        require_choice(self.missing, ("raise", "at_random"), "missing")
        return self.missing == "at_random"

    def _in_memory(self, data: Any, roles: Roles) -> tuple[Table, Roles, Blocks | None]:
        """The table or, of a Dask frame, a random sample."""
        if not is_lazy(data):
            return as_table(data), roles, None
        blocks = Blocks.of(data, roles)
        return blocks.sample(), replace(roles, cluster_ids=blocks.split_clusters), blocks

    def _read_training(
        self, table: Table, roles: Roles, catalogue: Any = None
    ) -> tuple[Schema, Rows]:
        if torch.device(self.device).type == "cuda" and not torch.cuda.is_available():
            raise ValueError(f"device={self.device!r}, but torch finds no GPU. Use device='cpu'.")
        usable = UsableRows.of(snapshot(table), roles)
        schema = Schema.learn(usable.frame, roles, catalogue)
        rows = Rows.of(usable, schema)
        check_log(rows.log, schema)
        logged = torch.bincount(rows.log.option, minlength=len(rows.log.options))[1:] > 0
        remedy = (
            "Correct it, or leave it out to have it learned. If whole groups were assigned "
            "together, name them with `cluster`."
        )
        refuse_contradicted(rows.log, schema, logged / logged.sum(), remedy)
        return schema, replace(rows, log=rows.log.to(self.device))

    @default_modes()
    def save(self, path: str | os.PathLike) -> None:
        """Write the model and its summaries to one file, with no pickle and no subject's row.

        An `outcome_model` or `propensity_model` is left out. The stored summaries still have its
        part; new rows are scored by the library's own models alone.
        """
        if self._analysis.training is not None:
            self._store_summaries()
        kind: Any = next(kind for kind in type(self).__mro__ if "_tag" in vars(kind))
        settings = {name: getattr(self, name) for name in kind._get_param_names()}
        settings |= {"device": "cpu", "outcome_model": None, "propensity_model": None}
        storage.save(storage.SavedModel.of(self._tag, settings, self._fit.fitted), path)

    def _repr_html_(self) -> str:
        name = type(self).__name__
        if not self.__sklearn_is_fitted__():
            return pages.card(f"{name}, not fitted", {}, (), repr(self))
        return self._card(name)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}
