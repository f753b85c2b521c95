"""Adjusted survival curves from a NESTER that was fitted on censored times."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import isotonic_regression

from causal_ppl.frames import limits
from causal_ppl.frames.groups import crossed
from causal_ppl.frames.treatments import Treatments
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.models.hazard import Hazard
from causal_ppl.queries.analysis import Analysis

TIMES, MOST_TIMES = 20, 200


def survival_curves(
    analysis: Analysis,
    data: Any = None,
    *,
    times: Sequence[float] | None = None,
    doses: Sequence[float] | None = None,
    prob: float = 0.95,
) -> pd.DataFrame:
    """The doubly robust chance of no event by each time, if everyone got each arm or dose.

    Args:
        data: Logged rows; by default the fitted ones.
        times: Up to the horizon; by default 20 or fewer, evenly spaced.
        doses: For a continuous treatment, which doses; by default a low, a middle and a high one.
        prob: The mass of each time's own interval.
    """
    family, schema = analysis.fitted.models.main.family, analysis.schema
    if not isinstance(family, Hazard):
        raise ValueError("Survival curves need a model that was fitted with `event` and `horizon`.")
    if doses is None and schema.actions.doses:
        values = schema.actions.doses.values.numpy()
        doses = np.unique(np.quantile(values, [0.15, 0.5, 0.85], method="nearest")).tolist()
    actions, index = Treatments.of(schema).listed(doses, with_control=True)
    times = _read_times(times, family)

    def compute() -> Estimates:
        whole, found = analysis.comparable(analysis.rows(data)), []
        for time in times:
            nuisance = replace(whole, models=tuple(_at(own, time) for own in whole.models))
            scores = (MeanOutcome(*action).score(nuisance) for action in actions)
            found.append([score.mean(whole.log.weight) for score in scores])
        labels = crossed(index, pd.Index(times, name="time"))
        estimates = Estimates.of(
            [own for curve in zip(*found, strict=True) for own in curve], labels
        )
        # The true curves never rise, so the nearest ones that do not are nearer to them.
        curves = estimates.estimate.reshape(len(actions), -1)
        falling = [isotonic_regression(curve, increasing=False).x for curve in curves]
        return replace(estimates, estimate=np.concatenate(falling))

    return analysis.summary(data, ("survival_curves", tuple(index), *times), compute).table(prob)


def _read_times(times: Any, family: Hazard) -> list[float]:
    horizon, step = family.horizon, family.step
    if times is None:
        even = np.arange(1, TIMES) * horizon / TIMES
        even = np.floor(even / step + 1e-6) * step if step > horizon / 1e4 else even
        return [*np.unique(even.round(12)).tolist(), horizon]
    times = np.atleast_1d(times).tolist()
    limits.refuse_above(len(times), MOST_TIMES, "times", "Use fewer.")
    if not times or not all(isinstance(t, Real) and 0 <= float(t) <= horizon for t in times):
        raise ValueError(f"`times` must be numbers from 0 to the horizon, {horizon:g}.")
    return sorted(set(map(float, times)))


def _at(models: Models, time: float) -> Models:
    """Neither a shift nor a user's model says anything of other times than the horizon."""
    family = models.main.family
    assert isinstance(family, Hazard)
    mixture = replace(models.main, family=family.survival_at(time), shift=(0.0, 0.0))
    return Models(models.logging, (mixture,))
