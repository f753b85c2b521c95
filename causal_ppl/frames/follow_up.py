"""Times to an event, some of which are censored.

A log holds such a time as one number, which is negative if follow-up ended with no event.
"""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns
from causal_ppl.frames.table import listing, plain, require_choice

MEASURES = ("rmst", "survival")
# A horizon is out of reach if this few would still be followed, while more than the second share
# have had no event.
LEAST_FOLLOWED, MOST_UNRESOLVED = 0.02, 0.05


def recorded(time: Tensor, is_event: Tensor) -> Tensor:
    return time.where(is_event, -time.clamp(min=1e-30))  # zero has no sign to keep


@dataclass(frozen=True)
class FollowUp:
    """Which column says whether an outcome's time is that of the event, and what is measured."""

    outcome: Hashable
    event: Hashable
    horizon: float
    measure: str = "rmst"

    @classmethod
    def of(cls, outcome: Hashable, event: Any, horizon: Any, measure: str) -> FollowUp | None:
        require_choice(measure, MEASURES, "measure")
        if event is None and horizon is None and measure == "rmst":
            return None
        if event is None or horizon is None:
            raise ValueError(
                "A time to an event needs both `event`, a column that is 1 for an event and 0 for "
                "a censored row, and `horizon`, the time up to which effects are measured."
            )
        if not isinstance(horizon, Real) or not 0 < float(horizon) < math.inf:
            raise ValueError(
                f"`horizon` must be a positive number in the units of {outcome!r}, not {horizon!r}."
            )
        return cls(outcome, plain(event), float(horizon), measure)

    @property
    def name(self) -> str:
        """Of what is measured, as it reads in a sentence."""
        if self.measure == "rmst":
            return f"{self.outcome} (up to {self.horizon:,.6g})"
        return f"the chance of no event by {self.outcome} = {self.horizon:,.6g}"

    def read(self, frame: pd.DataFrame) -> np.ndarray:
        """Durations count in days."""
        column = frame[self.outcome]
        is_duration = columns.kind_of(column) == "duration"
        time = columns.read_numbers(column, "duration" if is_duration else "number")
        columns.refuse_missing(self.outcome, np.isnan(time), "time to the event or to censoring")
        if (time < 0).any():
            raise ValueError(
                f"Column {self.outcome!r} has {(time < 0).sum():,} negative times, such as "
                f"{listing(time[time < 0], 1)}. Count time from the start of treatment."
            )
        codes, keys = columns.read_ids(frame[self.event], "event")
        if others := [key for key in keys if key not in ("0", "1")]:
            raise ValueError(
                f"Column {self.event!r} (event) must be 1 for an event and 0 for a censored row, "
                f"but also holds {listing(others, 5)}. Recode it."
            )
        return recorded(torch.tensor(time), torch.from_numpy((keys == "1")[codes])).numpy()

    def check(self, y: np.ndarray, arms: dict[str, np.ndarray]) -> None:
        """That there are events, and that each of these sets of rows is followed far enough."""
        if not ((y >= 0) & (y <= self.horizon)).any():
            raise ValueError(
                f"No row has an event ({self.event!r} = 1) by horizon={self.horizon:g}. Check that "
                "1 means an event, or raise the horizon."
            )
        for where, rows in arms.items():
            if (reach := min(_reach(y[rows]), np.abs(y).max())) < self.horizon:
                raise ValueError(
                    f"horizon={self.horizon:g} is beyond the follow-up: almost no one{where} is "
                    f"observed after {self.outcome!r} = {reach:g}. Use a horizon up to that."
                )


def _reach(y: np.ndarray) -> float:
    """The time after which follow-up has all but ended, by Kaplan and Meier, if that matters."""
    times, place = np.unique(np.abs(y), return_inverse=True)
    ended, events = np.bincount(place), np.bincount(place, y >= 0)
    at_risk = ended[::-1].cumsum()[::-1]
    unresolved = np.cumprod(1 - events / at_risk)
    followed = np.cumprod(1 - (ended - events) / (at_risk - events).clip(1))
    beyond = (followed < LEAST_FOLLOWED) & (unresolved > MOST_UNRESOLVED)
    return float(times[beyond][0]) if beyond.any() else math.inf
