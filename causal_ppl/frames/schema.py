"""Column roles, and the stored rules that turn a table into a `Log`."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns, known, limits
from causal_ppl.frames.actions import Actions, Arms
from causal_ppl.frames.covariates import Covariates
from causal_ppl.frames.features import Names
from causal_ppl.frames.log import Log
from causal_ppl.frames.table import listing, require_columns


@dataclass(frozen=True)
class Roles:
    """What each column is for."""

    covariates: tuple[Hashable, ...]
    outcomes: tuple[Hashable, ...]
    treatment: Hashable | None = None
    control: Any = None
    dose: Hashable | None = None
    candidate: Hashable | None = None
    candidate_features: tuple[Hashable, ...] = ()
    weights: Hashable | None = None
    cluster: Hashable | None = None
    propensity: Any = None
    candidate_propensity: Any = None
    dose_propensity: Any = None

    def check(self, frame: pd.DataFrame) -> None:
        if not self.covariates:
            raise ValueError("`covariates` is empty. List the columns known before treatment.")
        limits.refuse_above(len(frame), limits.MAX_ROWS, "rows", "Fit on a random sample.")
        limits.refuse_above(len(self.covariates), limits.MAX_COVARIATES, "covariates", "Use fewer.")
        limits.refuse_above(len(self.outcomes), limits.MAX_OUTCOMES, "outcomes", "Use fewer.")
        single = {
            role: getattr(self, role) for role in ("treatment", "dose", "candidate", "weights")
        }
        uses = [
            *(("covariate", name) for name in self.covariates),
            *(("outcome", name) for name in self.outcomes),
            *((role, name) for role, name in single.items() if name is not None),
        ]
        # A cluster may also be adjusted for, or set the weights.
        shared = isinstance(self.cluster, Hashable) and any(
            role in ("covariate", "weights") and isinstance(name, Hashable) and name == self.cluster
            for role, name in uses
        )
        if self.cluster is not None and not shared:
            uses.append(("cluster", self.cluster))
        seen: dict[Hashable, str] = {}
        for role, name in uses:
            if not isinstance(name, Hashable):
                raise TypeError(f"`{role}` takes one column name, not a {type(name).__name__}.")
            if name in seen:
                raise ValueError(
                    f"Column {name!r} is given twice, as {seen[name]} and as {role}. Keep one."
                )
            seen[name] = role
        require_columns(frame, seen)

    def usable_rows(self, frame: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
        """Which rows count, and a note on each kind of row that does not."""
        self.check(frame)
        columns.warn_if_shifted(frame)
        empty = columns.empty_rows(frame, self.outcomes[0])
        keep = ~empty
        notes = [f"{empty.sum():,} wholly empty rows were left out."] if empty.any() else []
        if self.weights is not None:
            weights = columns.read_complete(frame[self.weights][keep], "weights")
            if (weights < 0).any():
                raise ValueError(
                    f"Column {self.weights!r} has {(weights < 0).sum():,} negative weights, such "
                    f"as {listing(weights[weights < 0], 1)}. Weights must be zero or more."
                )
            keep[keep] = weights > 0
            if (weights == 0).any():
                notes.append(f"{(weights == 0).sum():,} rows of weight 0 were left out.")
        return keep, notes


@dataclass(frozen=True)
class Schema:
    """Roles with their learned encodings."""

    roles: Roles
    covariates: Covariates
    actions: Actions

    @classmethod
    def learn(cls, frame: pd.DataFrame, roles: Roles, catalogue: Any = None) -> "Schema":
        if len(frame) < limits.MIN_ROWS:
            raise ValueError(
                f"A fit needs {limits.MIN_ROWS} usable rows; the data has {len(frame)}."
            )
        arms = (
            None if roles.treatment is None else Arms.learn(frame[roles.treatment], roles.control)
        )
        actions = Actions.learn(
            frame, arms, roles.dose, roles.candidate, roles.candidate_features, catalogue
        )
        return cls(roles, Covariates.learn(frame, roles.covariates), actions)

    @property
    def names(self) -> Names:
        return Names(self.covariates.features, self.actions.features)

    def subjects(self, x: Tensor) -> Log:
        """Encoded covariates as a log in which nothing has happened yet."""
        zero = torch.zeros((), dtype=torch.float64).expand(len(x))
        return Log(x, zero.long(), zero, zero[:, None], zero + 1, self.actions.options)

    def encode(self, frame: pd.DataFrame) -> Log:
        """Usable rows as a log."""
        roles = self.roles
        option = self.actions.read_options(frame)
        outcomes = [columns.read_complete(frame[name], "outcome") for name in roles.outcomes]
        return Log(
            x=self.covariates.encode(frame)[0],
            option=torch.from_numpy(option),
            dose=self.actions.read_doses(frame, option > 0),
            y=torch.from_numpy(np.stack(outcomes, 1)),
            weight=self._weights(frame),
            options=self.actions.options,
            cluster=self._clusters(frame),
            known=self._known(frame, option > 0),
        )

    def _weights(self, frame: pd.DataFrame) -> Tensor:
        if self.roles.weights is None:
            return torch.ones(len(frame), dtype=torch.float64)
        return effective_weights(torch.tensor(columns.read_numbers(frame[self.roles.weights])))

    def _clusters(self, frame: pd.DataFrame) -> Tensor | None:
        if self.roles.cluster is None:
            return None
        codes, keys = columns.read_ids(frame[self.roles.cluster], "cluster")
        # Numbered in sorted order, so that the order of the rows cannot matter.
        return torch.from_numpy(pd.factorize(keys, sort=True)[0].astype(np.int64)[codes])

    def _known(self, frame: pd.DataFrame, treated: np.ndarray) -> dict[str, Tensor]:
        roles, found = self.roles, {}
        if roles.propensity is not None:
            found = known.read_arm_propensity(frame, roles.propensity, self.actions)
        for key, role, most in (
            ("option", "candidate_propensity", 1 + 1e-9),
            ("dose", "dose_propensity", np.inf),
        ):
            value = getattr(roles, role)
            if value is not None and not (isinstance(value, str) and value == "uniform"):
                found[key] = known.read_logged_propensity(frame, treated, value, role, most)
        return found


def effective_weights(weights: Tensor) -> Tensor:
    """Weights scaled to sum to their effective sample size, so that their units cannot matter."""
    relative = weights / weights.max()
    return relative * relative.sum() / relative.square().sum()
