"""Probabilities and charges that the user knows, read per row."""

import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames.actions import Actions
from causal_ppl.frames.columns import read_complete
from causal_ppl.frames.log import KnownPropensities
from causal_ppl.frames.table import listing, require_columns


def names_column(value: Any) -> bool:
    """A float is a constant; anything else names a column."""
    return not isinstance(value, float | np.floating)


def is_uniform(value: Any) -> bool:
    return isinstance(value, str) and value == "uniform"


def per_row(frame: pd.DataFrame, value: Any, role: str, rows: Any = slice(None)) -> np.ndarray:
    """A constant or a column, for the chosen rows."""
    if not names_column(value) or (isinstance(value, Real) and value not in frame.columns):
        if not math.isfinite(value):
            raise ValueError(f"`{role}` must be a finite number or a column name, not {value!r}.")
        return np.full(len(frame), float(value))[rows]
    if not isinstance(value, Hashable):
        raise TypeError(f"`{role}` takes a number or a column name, not a {type(value).__name__}.")
    require_columns(frame, [value])
    return read_complete(frame[value].iloc[rows], role)


def _probabilities(
    frame: pd.DataFrame, value: Any, role: str, most: float, rows: Any = slice(None)
) -> Tensor:
    values = per_row(frame, value, role, rows)
    is_arm = role == "propensity"  # an arm may have been certain, but a logged action was possible
    if (bad := (values < 0) | (values > most) | ((values == 0) & (not is_arm))).any():
        raise ValueError(
            f"{role}={value!r} is outside (0, {most:.3g}) in {int(bad.sum()):,} rows, such as "
            f"{listing(values[bad], 1)}. Give probabilities, not percentages."
        )
    return torch.tensor(values.copy())


def read_arm_propensity(frame: pd.DataFrame, value: Any, actions: Actions) -> KnownPropensities:
    """P(not control) and, from a mapping by arm, each option's probability given treatment."""
    if actions.arms is None:
        raise ValueError("`propensity` is the chance of being treated, and needs treatment arms.")
    if not isinstance(value, Mapping):
        return KnownPropensities(_probabilities(frame, value, "propensity", 1))
    arms = actions.arms
    given = {arms.index(arm): _probabilities(frame, p, "propensity", 1) for arm, p in value.items()}
    if absent := [label for i, label in enumerate(arms.labels) if i and i not in given]:
        raise ValueError(f"`propensity` lacks the arms {listing(absent)} of {arms.source!r}.")
    table = torch.stack([given[i] for i in range(1, len(arms.labels))], 1)
    treated = table.sum(1)
    if (treated > 1 + 1e-6).any() or (0 in given and ((treated + given[0] - 1).abs() > 0.02).any()):
        raise ValueError(f"`propensity` must sum to 1 over the arms of {arms.source!r}.")
    treated = treated.where(treated < 1 - 1e-6, 1.0)
    if len(arms.labels) == 2:
        return KnownPropensities(treated)
    return KnownPropensities(treated, (table / treated[:, None]).nan_to_num(1 / table.shape[1]))


def refuse_impossible(known: KnownPropensities, option: Tensor, value: Any) -> None:
    """Rows that got an arm of which they are said to have had no chance."""
    if known.treated is None:
        return
    chance = known.treated.where(option > 0, 1 - known.treated)
    if known.options is not None:
        own = known.options.gather(1, (option[:, None] - 1).clamp(min=0))[:, 0]
        chance = chance * own.where(option > 0, 1.0)
    if count := int((chance == 0).sum()):
        raise ValueError(
            f"propensity={value!r} gives {count:,} rows no chance of the arm that they got. It is "
            "the chance of not being a control: 0 suits only controls, and 1 only treated rows."
        )


def read_logged_propensity(
    frame: pd.DataFrame, treated: np.ndarray, value: Any, role: str, most: float
) -> Tensor | None:
    """The probability or density of each treated row's own candidate or dose."""
    if value is None or is_uniform(value):
        return None
    values = torch.ones(len(frame), dtype=torch.float64)
    values[treated] = _probabilities(frame, value, role, most, treated)
    return values


def read_charges(frame: pd.DataFrame, amounts: Sequence[Any]) -> Tensor:
    """The part of each cost that depends on the row; shape (rows, costs)."""
    charges = np.zeros((len(frame), len(amounts)))
    for position, amount in enumerate(amounts):
        if not isinstance(amount, Mapping):
            is_number = isinstance(amount, int | np.integer) or not names_column(amount)
            charges[:, position] = per_row(frame, float(amount) if is_number else amount, "Cost")
    return torch.from_numpy(charges)
