"""NESTER's treatments, arms or doses, between the user's labels and encoded actions."""

import math
from dataclasses import dataclass, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns, text
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.schema import Schema
from causal_ppl.frames.table import require_columns

MOST_NUMERIC_ARMS = 10
MOST_DOSES = 1_000
Action = tuple[int, float]  # option and dose, encoded


def is_continuous(column: pd.Series, treatment_type: str) -> bool:
    if treatment_type != "auto":
        return treatment_type == "continuous"
    if columns.kind_of(column) == "number":
        return column.nunique() > MOST_NUMERIC_ARMS
    labels = columns.distinct(column)[1]
    if len(labels) > MOST_NUMERIC_ARMS and not columns.is_categorical(column):
        text.refuse_disguised_text(column.name, labels)
    return False


def read_dose(value: Any, name: object) -> float:
    if not isinstance(value, Real | Decimal) or not math.isfinite(value):
        raise ValueError(f"A dose of {name!r} must be a finite number, not {value!r}.")
    return float(value)


def read_doses(values: Any, name: object) -> list[float]:
    doses = [read_dose(value, name) for value in np.atleast_1d(values).tolist()]
    if not 0 < len(doses) <= MOST_DOSES:
        raise ValueError(f"Give from 1 to {MOST_DOSES:,} doses of {name!r}, not {len(doses):,}.")
    return doses


@dataclass(frozen=True)
class Treatments:
    actions: Actions
    name: Any
    control: Any

    @classmethod
    def of(cls, schema: Schema) -> Treatments:
        arms, doses = schema.actions.arms, schema.actions.doses
        if take_up := schema.roles.take_up:
            return cls(replace(schema.actions, arms=take_up), take_up.source, take_up.labels[0])
        if arms:
            return cls(schema.actions, arms.source, arms.labels[0])
        assert doses is not None
        control = schema.roles.control
        return cls(
            schema.actions, doses.feature.source, doses.median if control is None else control
        )

    @property
    def two_arms(self) -> bool:
        return self.actions.arms is not None and len(self.actions.arms.labels) == 2

    def read(self, label: Any, role: str) -> Action:
        """One arm or dose. None means the control, or the only other arm for a "treatment"."""
        arms, doses = self.actions.arms, self.actions.doses
        if label is None and role == "treatment":
            if not self.two_arms:
                valid = f"one of {list(arms.labels)}" if arms else "a dose"
                raise ValueError(
                    f"Say which value of {self.name!r} to use: pass treatment=, {valid}."
                )
            return 1, 0.0
        label = self.control if label is None else label
        if arms:
            return arms.index(label), 0.0
        assert doses is not None
        return 1, float(doses.encode(read_dose(label, self.name)))

    def logged(self, frame: pd.DataFrame) -> tuple[Tensor, Tensor]:
        """Each row's own treatment."""
        if self.name not in frame.columns:
            raise ValueError(
                f"The data has no column {self.name!r}. Pass treatment= to choose one."
            )
        require_columns(frame, [self.name])
        option = self.actions.read_options(frame)
        return torch.from_numpy(option), self.actions.read_doses(frame, option > 0)

    def listed(self, doses: Any, with_control: bool) -> tuple[list[Action], pd.Index]:
        """The arms, or the given doses, or a spread of logged doses."""
        arms, logged = self.actions.arms, self.actions.doses
        if arms and doses is not None:
            raise ValueError(f"`doses` is for a continuous treatment, and {self.name!r} has arms.")
        if arms:
            labels = list(arms.labels[0 if with_control else 1 :])
        elif doses is not None:
            labels = read_doses(doses, self.name)
        else:
            assert logged is not None
            labels = logged.values.tolist()
            if not with_control:
                labels = [
                    dose
                    for dose in labels[slice(None) if logged.discrete else slice(1, None, 3)]
                    if dose != self.control
                ]
        return [self.read(label, "treatment") for label in labels], pd.Index(labels, name=self.name)
