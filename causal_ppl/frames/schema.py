"""Column roles, and the stored rules that turn a table into a `Log`."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns, known, limits
from causal_ppl.frames.actions import Actions, Arms, positions
from causal_ppl.frames.anonymity import MIN_GROUP
from causal_ppl.frames.covariates import Covariates
from causal_ppl.frames.features import Names
from causal_ppl.frames.follow_up import FollowUp
from causal_ppl.frames.groupings import Grouping, learn_groupings, read_levels
from causal_ppl.frames.log import KnownPropensities, Log
from causal_ppl.frames.table import as_frame, as_table, listing, present, require_columns
from causal_ppl.runtime import note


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
    costs: tuple[Any, ...] = ()  # the amount of each `Cost`
    subject: Hashable | None = None
    policy_covariates: tuple[Hashable, ...] | None = None  # those that decisions read, if not all
    follow_ups: tuple[FollowUp, ...] = ()
    missing_at_random: bool = False
    take_up: Arms | None = None  # if `treatment` is an instrument; it is then the last outcome
    # Ids that keep their numbers in every block of a Dask frame; never saved.
    cluster_ids: tuple[str, ...] = ()

    def follow_up(self, outcome: Hashable) -> FollowUp | None:
        return next((own for own in self.follow_ups if own.outcome == outcome), None)

    @property
    def events(self) -> list[Hashable]:
        return [*dict.fromkeys(own.event for own in self.follow_ups)]

    @property
    def measured(self) -> str:
        """What effects on the first outcome are effects on."""
        if follow_up := self.follow_up(self.outcomes[0]):
            return follow_up.name
        return f"{self.outcomes[0]}{' among compliers' * bool(self.take_up)}"

    @property
    def columns(self) -> list[Any]:
        """Every setting that may name a column of a log."""
        by_arm = self.propensity.values() if isinstance(self.propensity, Mapping) else ()
        given = (self.propensity, *by_arm, self.candidate_propensity, self.dose_propensity)
        single = (self.treatment, self.dose, self.candidate, self.weights, self.cluster)
        names = (*given, *self.costs, *single, self.subject)
        texts = [name for name in names if isinstance(name, str) and not known.is_uniform(name)]
        return [*self.covariates, *self.outcomes, *self.events, *texts]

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
            *(("event", name) for name in self.events),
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

    def usable_rows(self, frame: pd.DataFrame) -> np.ndarray:
        """Which rows count. Each kind of row that does not is noted."""
        self.check(frame)
        keep = ~columns.empty_rows(frame, self.outcomes[0])
        if not keep.all():
            note(f"{(~keep).sum():,} wholly empty rows were left out.")
        if self.weights is not None:
            weights = _read_weights(frame[self.weights][keep])
            keep[keep] = weights > 0
            if (weights == 0).any():
                note(f"{(weights == 0).sum():,} rows of weight 0 were left out.")
        return keep


def _read_weights(column: pd.Series) -> np.ndarray:
    weights = columns.read_complete(column, "weights")
    if (weights < 0).any():
        raise ValueError(
            f"Column {column.name!r} has {(weights < 0).sum():,} negative weights, such as "
            f"{listing(weights[weights < 0], 1)}. Weights must be zero or more."
        )
    return weights


@dataclass(frozen=True)
class Schema:
    """Roles with their learned encodings."""

    roles: Roles
    covariates: Covariates
    actions: Actions
    groupings: tuple[Grouping, ...] = ()

    @classmethod
    def learn(cls, frame: pd.DataFrame, roles: Roles, catalogue: Any = None) -> Schema:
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
        covariates = Covariates.learn(frame, roles.covariates).with_gaps(frame)
        if covariates.left_out:
            note(
                f"These covariates do not vary, or are known in under {MIN_GROUP} rows, and were "
                f"left out: {listing(covariates.left_out, 20)}."
            )
        read = roles.covariates if roles.policy_covariates is None else roles.policy_covariates
        groupings = learn_groupings(frame, covariates.sources, read, roles.cluster)
        return cls(roles, covariates, actions, groupings)

    @property
    def names(self) -> Names:
        return Names(self.covariates.features, self.actions.features)

    @property
    def acting_covariates(self) -> Covariates:
        """Those that decisions may read."""
        chosen = self.roles.policy_covariates
        return self.covariates if chosen is None else self.covariates.only(chosen)

    def subjects(self, x: Tensor, frame: pd.DataFrame | None = None) -> Log:
        """Encoded covariates as a log in which nothing has happened yet, with a frame's levels."""
        zero = torch.zeros((), dtype=torch.float64).expand(len(x))
        log = Log(x, zero.long(), zero, zero[:, None], zero + 1, self.actions.options)
        levels = torch.zeros(len(x), len(self.groupings), dtype=torch.int32)
        if frame is not None:
            levels = read_levels(frame, self.groupings, logged=False)
        return replace(log, levels=levels if self.groupings else None, groupings=self.groupings)

    def read_subjects(self, data: Any, counted: bool) -> tuple[pd.Index, Log]:
        """Only what decisions may read. `counted` adds what shares and budgets need."""
        roles, table = self.roles, as_table(data)
        covariates = self.acting_covariates
        weights = present(table, [roles.weights] if counted and roles.weights is not None else [])
        extras = [name for name in (*roles.costs, roles.subject) if isinstance(name, str)]
        frame = as_frame(table, [*covariates.sources, *extras, *weights])
        x, in_range = covariates.encode(frame)
        log = self._with_extras(
            replace(self.subjects(x, frame), in_range=torch.from_numpy(in_range)), frame
        )
        if weights:
            require_columns(frame, weights)
            log = replace(log, weight=torch.tensor(_read_weights(frame[roles.weights])))
        if counted or roles.subject is not None:
            labels = pd.util.hash_pandas_object(frame.index, categorize=False).to_numpy()
            log = replace(log, label=torch.tensor(labels.view(np.int64)))
        return frame.index, log

    def _with_extras(self, log: Log, frame: pd.DataFrame) -> Log:
        log = replace(log, charges=known.read_charges(frame, self.roles.costs))
        if self.roles.subject is None:
            return log
        require_columns(frame, [self.roles.subject])
        codes, keys = columns.read_ids(frame[self.roles.subject], "subject")
        # Hashed, so that a subject has the same number in every partition of a Dask frame.
        numbers = (pd.util.hash_array(keys, categorize=False) >> 1).astype(np.int64)
        return replace(log, subject=torch.from_numpy(numbers[codes]))

    def encode(self, frame: pd.DataFrame) -> Log:
        """Usable rows as a log, in their own order."""
        roles = self.roles
        option = self.actions.read_options(frame)
        outcomes = [self._outcome(frame, name) for name in roles.outcomes]
        log = Log(
            x=self.covariates.encode(frame)[0],
            option=torch.from_numpy(option),
            dose=self.actions.read_doses(frame, option > 0),
            y=torch.from_numpy(np.stack(outcomes, 1)),
            weight=self._weights(frame),
            options=self.actions.options,
            cluster=self._clusters(frame),
            known=self._known(frame, option > 0),
            levels=read_levels(frame, self.groupings, logged=True) if self.groupings else None,
            groupings=self.groupings,
        )
        known.refuse_impossible(log.known, log.option, roles.propensity)
        return self._with_extras(log, frame)

    def _outcome(self, frame: pd.DataFrame, name: Hashable) -> np.ndarray:
        roles = self.roles
        if follow_up := roles.follow_up(name):
            return follow_up.read(frame)
        if roles.take_up and name == roles.take_up.source:
            return positions(frame[name], roles.take_up.labels, "arm").astype(float)
        values = columns.read_numbers(frame[name])
        if not roles.missing_at_random:
            advice = "If they are missing at random given the covariates and the treatment, set "
            advice += "missing='at_random'. "
            columns.refuse_missing(name, np.isnan(values), "outcome", advice * (not roles.take_up))
        return values

    def _weights(self, frame: pd.DataFrame) -> Tensor:
        if self.roles.weights is None:
            return torch.ones(len(frame), dtype=torch.float64)
        return effective_weights(torch.tensor(columns.read_numbers(frame[self.roles.weights])))

    def _clusters(self, frame: pd.DataFrame) -> Tensor | None:
        if self.roles.cluster is None:
            return None
        codes, keys = columns.read_ids(frame[self.roles.cluster], "cluster")
        # Numbered in sorted order, so that the order of the rows cannot matter.
        order = pd.Index([*self.roles.cluster_ids, *np.sort(keys)], dtype=object).unique()
        return torch.from_numpy(order.get_indexer(keys).astype(np.int64)[codes])

    def _known(self, frame: pd.DataFrame, treated: np.ndarray) -> KnownPropensities:
        roles, arms = self.roles, KnownPropensities()
        if roles.propensity is not None:
            arms = known.read_arm_propensity(frame, roles.propensity, self.actions)
        option, dose = (
            known.read_logged_propensity(frame, treated, getattr(roles, role), role, most)
            for role, most in (("candidate_propensity", 1 + 1e-9), ("dose_propensity", np.inf))
        )
        return replace(arms, option=option, dose=dose)


def effective_weights(weights: Tensor) -> Tensor:
    """Weights scaled to sum to their effective sample size, so that their units cannot matter."""
    relative = weights / weights.max()
    return relative * relative.sum() / relative.square().sum()
