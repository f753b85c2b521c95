"""The options of a log (its arms or candidates) and its doses."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns, limits, text
from causal_ppl.frames.catalogue import read_catalogue
from causal_ppl.frames.columns import level_key
from causal_ppl.frames.covariates import Covariates
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.features import Feature, level_flag, quoted
from causal_ppl.frames.table import listing, require_columns

# With features, each candidate also gets a flag of its own while there are this few.
FLAGGED_CANDIDATES = 32


@dataclass(frozen=True)
class Arms:
    """The labels of a treatment column, the control first."""

    source: Hashable
    labels: tuple[Any, ...]

    @classmethod
    def learn(cls, column: pd.Series, control: Any) -> Arms:
        name = column.name
        codes, spellings = columns.distinct(column)
        codes, by_key = columns.merged(codes, spellings)
        keys, labels = list(by_key), list(by_key.values())
        columns.refuse_missing(name, codes < 0, "treatment")
        infinite = [code for code, key in enumerate(keys) if key in ("inf", "-inf")]
        columns.refuse_infinite(name, np.isin(codes, infinite))
        limits.refuse_above(
            len(labels),
            limits.MAX_ARMS,
            f"arms in {name!r} ({listing(labels, 3)})",
            "If it is a dose, hold it as numbers; if these are offers, use CTPM's `candidate`.",
        )
        text.refuse_near_spellings(name, map(str, spellings), "arms")
        counts = np.bincount(codes)
        census = ", ".join(f"{a!r} ({n:,} rows)" for a, n in zip(labels, counts, strict=True))
        if len(keys) < 2:
            raise ValueError(f"Column {name!r} has one arm only: {census}. An effect needs two.")
        if control is None and set(keys) != {"0", "1"}:
            raise ValueError(f"Column {name!r} has the arms {census}. Name one with `control=`.")
        reference = level_key(0 if control is None else control)
        if reference not in keys:
            raise ValueError(f"control={control!r} is not an arm of {name!r}. Use one of {census}.")
        if counts.min() < limits.MIN_ARM_ROWS:
            raise ValueError(
                f"Column {name!r} has an arm of fewer than {limits.MIN_ARM_ROWS} rows: {census}. "
                "Merge that arm with another, or drop its rows."
            )
        return cls(name, (by_key.pop(reference), *_in_order(list(by_key.values()))))

    def index(self, label: Any) -> int:
        return int(positions(pd.Series([label], name=self.source), self.labels, "arm")[0])

    @property
    def flag(self) -> Feature:
        """How "treated" reads in a program."""
        name = str(self.source)
        if [level_key(label) for label in self.labels] == ["0", "1"]:
            return Feature(name, self.source, kind="flag", negation=f"not {quoted(name)}")
        control = level_flag(self.source, self.labels[0])
        if len(self.labels) == 2:
            return replace(level_flag(self.source, self.labels[1]), negation=control.name)
        return replace(control, name=control.negation, negation=control.name)


@dataclass(frozen=True)
class Actions:
    """Everything that can be done to a subject. Option 0 is the control; the rest have labels."""

    arms: Arms | None
    candidate: Hashable | None
    labels: tuple[Any, ...]
    flagged: tuple[Any, ...]
    describe: Covariates
    options: Tensor
    doses: Doses | None

    @classmethod
    def learn(
        cls,
        frame: pd.DataFrame,
        arms: Arms | None,
        dose: Hashable | None,
        candidate: Hashable | None,
        features: Sequence[Hashable],
        catalogue: Any,
    ) -> Actions:
        treated = _arm_codes(frame, arms) > 0
        labels: tuple[Any, ...] = arms.labels[1:] if arms else (None,)
        if candidate is not None and len(labels) > 1:
            raise ValueError(
                f"The treatment has several arms ({listing(labels)}), which act as the candidates. "
                f"Leave out candidate={candidate!r}, or make the treatment two-armed."
            )
        actions = cls(arms, candidate, labels, (), Covariates(()), torch.empty(0), None)
        if candidate is None:
            actions = replace(actions, flagged=labels if len(labels) > 1 else ())
            actions = replace(actions, options=actions._table(labels, torch.empty(len(labels), 0)))
        else:
            actions = actions._with_catalogue(frame[candidate][treated], features, catalogue)
        if dose is None:
            return actions
        given = _given_doses(frame[dose], treated)
        doses = Doses.learn(dose, given)
        spread = pd.Series(given).groupby(actions.read_options(frame)[treated]).agg(["min", "max"])
        if (spread["min"] == spread["max"]).all():
            raise ValueError(
                f"The candidate or arm determines {dose!r} (each has one dose), so the dose has no "
                "effect of its own. Use it as a candidate feature, or split it into two arms."
            )
        return replace(actions, doses=doses)

    def _with_catalogue(
        self, logged: pd.Series, features: Sequence[Hashable], catalogue: Any
    ) -> Actions:
        seen = _in_order(columns.read_labels(logged)[1])
        columns.refuse_missing(logged.name, columns.is_blank(logged), "candidate of treated rows")
        if catalogue is None:
            if features:
                raise ValueError(
                    f"candidate_features ({listing(features)}) need a catalogue: pass "
                    "fit(data, candidates=table), with one row per candidate, indexed by its id."
                )
            text.refuse_near_spellings(logged.name, map(level_key, seen), "candidates")
            catalogue = pd.DataFrame(index=pd.Index(seen, name=self.candidate))
        catalogue = read_catalogue(catalogue, self.candidate, seen, features)
        require_columns(catalogue, features, "catalogue")
        describe = Covariates.learn(catalogue, features, group=1)
        if not describe.features:
            limits.refuse_above(
                len(seen),
                limits.MAX_CANDIDATES_WITHOUT_FEATURES,
                f"candidates in {logged.name!r} without features",
                "Describe them with `candidate_features`.",
            )
        flagged = seen if len(seen) <= FLAGGED_CANDIDATES or not describe.features else []
        return replace(self, describe=describe, flagged=tuple(flagged))._offering(catalogue)

    def restricted(self, candidates: Any) -> tuple[Actions, Tensor]:
        """These actions with a list of known ids, or with another catalogue.

        Also gives each option's number among the present ones, or -1 if it is new.
        """
        if isinstance(candidates, list | tuple | set | range | pd.Index | pd.Series | np.ndarray):
            if not len(candidates):
                raise ValueError(f"`candidates` is empty. List some of {listing(self.labels, 20)}.")
            role = "arm" if self.candidate is None else "candidate"
            chosen = np.unique(
                positions(pd.Series(list(candidates), name="candidates"), self.labels, role)
            )
            same = torch.tensor([0, *(chosen + 1)])
            return replace(
                self, labels=tuple(self.labels[i] for i in chosen), options=self.options[same]
            ), same
        if self.candidate is None:
            raise ValueError(f"`candidates` must be a list from {listing(self.labels, 20)}.")
        features = self.describe.sources
        offered = self._offering(read_catalogue(candidates, self.candidate, self.labels, features))
        place = {level_key(label): i + 1 for i, label in enumerate(self.labels)}
        return offered, torch.tensor(
            [0, *(place.get(level_key(label), -1) for label in offered.labels)]
        )

    def _offering(self, catalogue: pd.DataFrame) -> Actions:
        features = self.describe.encode(catalogue, "catalogue")[0]
        labels = tuple(catalogue.index.tolist())
        return replace(self, labels=labels, options=self._table(labels, features))

    def _table(self, labels: Sequence[Any], features: Tensor) -> Tensor:
        keys = np.array([level_key(label) for label in labels])
        flags = keys[:, None] == np.array([level_key(label) for label in self.flagged], dtype=str)
        head = torch.tensor([1.0, 0.0]).expand(len(keys), 2)
        rows = torch.cat([head, torch.from_numpy(flags), features], 1).double()
        return torch.cat([torch.zeros_like(rows[:1]), rows])

    @property
    def features(self) -> tuple[Feature, ...]:
        treated = self.arms.flag if self.arms else Feature("treated", kind="flag")
        source = self.candidate if self.candidate is not None else treated.source
        return (
            treated,
            self.doses.feature if self.doses else Feature("dose"),
            *(level_flag(source, label) for label in self.flagged),
            *self.describe.features,
        )

    def read_options(self, frame: pd.DataFrame) -> np.ndarray:
        option = _arm_codes(frame, self.arms)
        if self.candidate is not None:
            treated = option > 0
            option[treated] = 1 + positions(
                frame[self.candidate][treated], self.labels, "candidate"
            )
        return option

    def read_doses(self, frame: pd.DataFrame, treated: np.ndarray) -> Tensor:
        dose = torch.zeros(len(frame), dtype=torch.float64)
        if self.doses:
            dose[treated] = self.doses.encode(
                _given_doses(frame[self.doses.feature.source], treated)
            )
        return dose


def positions(column: pd.Series, labels: Sequence[Any], role: str) -> np.ndarray:
    """Where each row's label stands among `labels`."""
    codes, found = columns.read_labels(column)
    columns.refuse_missing(column.name, codes < 0, role)
    place = {level_key(label): position for position, label in enumerate(labels)}
    if unknown := [label for label in found if level_key(label) not in place]:
        remedy = "Add them to the catalogue." if role == "candidate" else "Use one of those."
        raise ValueError(
            f"Column {column.name!r} has an unknown {role}: {listing(unknown, 5)}. The known ones "
            f"are {listing(labels, limits.MAX_ARMS)}. {remedy}"
        )
    return np.array([place[level_key(label)] for label in found], dtype=np.int64)[codes]


def _given_doses(column: pd.Series, treated: np.ndarray) -> np.ndarray:
    doses = columns.read_complete(column[treated], "dose of treated rows")
    # With arms, a spreadsheet's row of totals shows as a missing or unknown arm. A dose hides it.
    others = doses[:-1]
    stands_out = len(doses) >= limits.MIN_ROWS and doses[-1] > 4 * np.abs(others).max()
    if stands_out and np.isclose(doses[-1], others.sum(), rtol=1e-3, atol=0):
        raise ValueError(
            f"The last value of {column.name!r}, {doses[-1]:g}, is the sum of the others, so that "
            "row holds totals. Drop it."
        )
    return doses


def _arm_codes(frame: pd.DataFrame, arms: Arms | None) -> np.ndarray:
    if arms is None:
        return np.ones(len(frame), dtype=np.int64)
    return positions(frame[arms.source], arms.labels, "arm")


def _in_order(labels: list[Any]) -> list[Any]:
    numeric = all(isinstance(label, int | float) for label in labels)
    return sorted(labels) if numeric else sorted(labels, key=level_key)
