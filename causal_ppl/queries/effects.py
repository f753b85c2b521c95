"""Programs and per-row effects from a fitted NESTER."""

from collections.abc import Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.diagnostics.contrasts import Unavailable
from causal_ppl.frames.blocks import is_lazy
from causal_ppl.frames.log import Log
from causal_ppl.frames.table import as_frame, plain
from causal_ppl.frames.treatments import Action, Treatments
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.estimands import TARGETS
from causal_ppl.inference.estimation.estimates import Estimates, bounds_of_sum
from causal_ppl.models.likelihood import OutcomeModel
from causal_ppl.queries import dask_frames
from causal_ppl.queries.analysis import Analysis
from causal_ppl.reporting.findings import label
from causal_ppl.reporting.formulas import Formula, programs_table


def mixture_of(analysis: Analysis) -> Mixture:
    return analysis.fitted.models.main


def is_weak(analysis: Analysis) -> bool:
    return getattr(analysis.fitted.models, "is_weak", False)


def refuse_instrument(analysis: Analysis, asked: str) -> None:
    if analysis.schema.roles.take_up:
        raise Unavailable(
            f"{asked} does not apply with an instrument, which shows only how much the treatment "
            "changes the outcome of compliers. Use `effect` or `average_effect`."
        )


def targets(analysis: Analysis) -> tuple[str, ...]:
    return ("all",) if analysis.schema.actions.doses or analysis.schema.roles.take_up else TARGETS


def training_log(analysis: Analysis) -> Log:
    """The fitted rows as the programs saw them, with out-of-fold propensities."""
    log = replace(analysis.trained.rows.log, propensity=analysis.trained.propensity)
    return analysis.fitted.models.modelled(log)


def pairs(
    analysis: Analysis, treatment: Any, baseline: Any
) -> dict[Hashable, tuple[Action, Action]]:
    """Actions and their baseline, by name."""
    treatments, doses = Treatments.of(analysis.schema), analysis.schema.actions.doses
    if doses is None:
        arms = [treatments.control, *treatments.listed(None, with_control=False)[1]]
    else:
        place = torch.searchsorted(doses.shares.cumsum(0), doses.shares.new_tensor([0.25, 0.75]))
        low, high = doses.values[place if place[0] < place[1] else [0, -1]].tolist()
        baseline = low if baseline is None and analysis.schema.roles.control is None else baseline
        arms = [low if high == (treatments.control if baseline is None else baseline) else high]
    against = treatments.read(baseline, "control")
    found = {
        arm if baseline is None else f"{label(arm)} vs {label(baseline)}": (action, against)
        for arm in (arms if treatment is None else [plain(treatment)])
        if (action := treatments.read(arm, "treatment")) != against
    }
    if not found:
        raise ValueError(f"treatment={treatment!r} is the baseline itself. Choose another.")
    return found


def program(analysis: Analysis) -> Formula:
    """The best program. It prints as a formula, and has `effect` and `stability`."""
    schema = analysis.schema
    return Formula.of(analysis.fitted.models, schema, treatments=Treatments.of(schema))


def programs(analysis: Analysis) -> pd.DataFrame:
    """The averaged programs: `program`, `loss` and `structural_cost` in nats, and `weight`."""
    return programs_table(mixture_of(analysis), program(analysis).names)


def family(analysis: Analysis) -> str:
    """The outcome family in use."""
    return mixture_of(analysis).family.name


def treatment_type(analysis: Analysis) -> str:
    """`"discrete"` or `"continuous"`."""
    return "continuous" if analysis.schema.actions.doses else "discrete"


def model(analysis: Analysis) -> OutcomeModel:
    """The best program as a Pyro model of the fitted rows."""
    mixture, log = mixture_of(analysis), None
    if analysis.training is not None:
        log = training_log(analysis)[torch.from_numpy(analysis.training.rows.source.argsort())]
    fit = mixture.best
    return OutcomeModel(fit.program, fit.precision, mixture.family, fit.noise, log)


def effect(
    analysis: Analysis,
    data: Any,
    treatment: Any = None,
    baseline: Any = None,
    *,
    prob: float = 0.95,
) -> pd.DataFrame:
    """Each row's conditional mean effect of `treatment` against `baseline`.

    With two arms both may be left out. `baseline` defaults to the control. Returns `estimate`,
    `sd`, `lower`, `upper` and `supported` on the index of `data`, lazily for a Dask frame.
    """
    if is_lazy(data):
        settings = {"treatment": treatment, "baseline": baseline, "prob": prob}
        return dask_frames.map_rows(data, partial(effect, analysis.without_rows(), **settings))
    treatments = Treatments.of(analysis.schema)
    actions = [treatments.read(treatment, "treatment"), treatments.read(baseline, "control")]
    frame = as_frame(data, analysis.schema.covariates.sources)
    return _per_row(analysis, frame, actions).table(prob)


def predict(
    analysis: Analysis, data: Any, treatment: Any = None, *, prob: float = 0.95
) -> pd.DataFrame:
    """Each row's expected outcome under `treatment`; by default, under the row's own.

    The interval is for the mean, not for a single outcome. Columns are as for `effect`.
    """
    refuse_instrument(analysis, "`predict`")
    if is_lazy(data):
        score = partial(predict, analysis.without_rows(), treatment=treatment, prob=prob)
        return dask_frames.map_rows(data, score)
    treatments, used = Treatments.of(analysis.schema), analysis.schema.covariates.sources
    if treatment is None:
        frame = as_frame(data, [*used, treatments.name])
        return _per_row(analysis, frame, [treatments.logged(frame)]).table(prob)
    action = treatments.read(treatment, "treatment")
    return _per_row(analysis, as_frame(data, used), [action]).table(prob)


def subjects(analysis: Analysis, frame: pd.DataFrame) -> tuple[Log, np.ndarray]:
    """Rows as per-row answers read them, and which lie in the fitted ranges."""
    x, in_range = analysis.schema.covariates.encode(frame)
    log = analysis.schema.subjects(x, frame).to(analysis.device)
    return analysis.fitted.models.logging.with_features(log), in_range


def _per_row(analysis: Analysis, frame: pd.DataFrame, actions: list[tuple[Any, Any]]) -> Estimates:
    models, mixture = analysis.fitted.models, mixture_of(analysis)
    log, in_range = subjects(analysis, frame)
    sides = models.sides(log, *actions)
    with analysis.bar("scoring", len(log), "row") as bar:
        mean, variance = mixture.moments(*sides, bar=bar)
    logged = torch.stack([models.supports(log.given(*action)) for action in actions]).all(0)
    return Estimates(
        frame.index,
        mean.cpu().numpy(),
        np.full(len(log), np.inf) if is_weak(analysis) else variance.sqrt().cpu().numpy(),
        bounds=bounds_of_sum((1, -1)[: len(sides)], [mixture.family.bounds] * len(sides)),
        extra={"supported": in_range & (logged & analysis.in_region(log.x)).cpu().numpy()},
    )
