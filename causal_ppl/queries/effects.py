"""Programs, effects and averages from a fitted NESTER."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.frames.groups import read_groups
from causal_ppl.frames.log import Log
from causal_ppl.frames.table import as_frame, require_choice
from causal_ppl.frames.treatments import Treatments
from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.estimation.average_effects import (
    TARGETS,
    Groups,
    average_effects,
    average_outcomes,
)
from causal_ppl.inference.estimation.estimates import Draws
from causal_ppl.inference.estimation.nuisance import Models
from causal_ppl.models.likelihood import Likelihood, OutcomeModel
from causal_ppl.queries import dask_frames
from causal_ppl.queries.checks import Diagnosed
from causal_ppl.reporting.formulas import Formula, programs_table


class Effects(Diagnosed):
    """The estimates of a fitted `NESTER`."""

    @property
    def _mixture(self) -> Mixture:
        return self._fitted.models.outcomes[0]

    @property
    def _treatments(self) -> Treatments:
        return Treatments.of(self._schema)

    @property
    def program_(self) -> Formula:
        """The best program. It prints as a formula, and has `effect` and `stability`."""
        schema = self._schema
        return Formula(
            self._mixture, schema.names, str(schema.roles.outcomes[0]), self._treatments.two_arms
        )

    @property
    def programs_(self) -> pd.DataFrame:
        """The averaged programs: `program`, `loss` and `structural_cost` in nats, and `weight`."""
        return programs_table(self._mixture, self._schema.names)

    @property
    def family_(self) -> str:
        """The outcome family in use."""
        return self._mixture.family.name

    @property
    def treatment_type_(self) -> str:
        """`"discrete"` or `"continuous"`."""
        return "continuous" if self._schema.actions.doses else "discrete"

    @property
    def model_(self) -> OutcomeModel:
        """The best program as a Pyro model of the fitted rows."""
        fit, log = self._mixture.best, self._training_log if self._state.rows else None
        return OutcomeModel(fit.program, fit.precision, self._mixture.family, fit.noise, log)

    @property
    def _training_log(self) -> Log:
        """The fitted rows as the programs saw them, with out-of-fold propensities."""
        return replace(self._rows(None).log, propensity=self._state.derived["propensity"])

    @property
    def _likelihood(self) -> Likelihood:
        log = self._training_log
        return Likelihood.of(log, log.y[:, 0], self._mixture.family)

    @property
    def _targets(self) -> tuple[str, ...]:
        return TARGETS if self.treatment_type_ == "discrete" else ("all",)

    def effect(
        self, data: Any, treatment: Any = None, baseline: Any = None, *, prob: float = 0.95
    ) -> pd.DataFrame:
        """Each row's conditional mean effect of `treatment` against `baseline`.

        With two arms both may be left out. `baseline` defaults to the control. Returns `estimate`,
        `sd`, `lower`, `upper` and `supported` on the index of `data`, lazily for a Dask frame.
        """
        if dask_frames.is_lazy(data):
            score = partial(
                self._without_rows().effect, treatment=treatment, baseline=baseline, prob=prob
            )
            return dask_frames.map_rows(data, score)
        actions = [
            self._treatments.read(treatment, "treatment"),
            self._treatments.read(baseline, "control"),
        ]
        return self._per_row(as_frame(data), actions).table(prob)

    def predict(self, data: Any, treatment: Any = None, *, prob: float = 0.95) -> pd.DataFrame:
        """Each row's expected outcome under `treatment`; by default, under the row's own.

        The interval is for the mean, not for a single outcome. Columns are as for `effect`.
        """
        if dask_frames.is_lazy(data):
            return dask_frames.map_rows(
                data, partial(self._without_rows().predict, treatment=treatment, prob=prob)
            )
        frame, treatments = as_frame(data), self._treatments
        action = (
            treatments.logged(frame)
            if treatment is None
            else treatments.read(treatment, "treatment")
        )
        return self._per_row(frame, [action]).table(prob)

    def _per_row(self, frame: pd.DataFrame, actions: list[tuple[Any, Any]]) -> Draws:
        schema, logging, mixture = self._schema, self._fitted.models.logging, self._mixture
        x, inside = schema.covariates.encode(frame)
        subjects = logging.with_features(schema.subjects(x).to(self.device))
        sides = [subjects.given(*action) for action in actions]
        with self._working("scoring") as bar:
            mean, variance = mixture.moments(sides[0], sides[1] if len(sides) > 1 else None, bar)
        supported = (
            inside & torch.stack([logging.supports(side) for side in sides]).all(0).cpu().numpy()
        )
        low, high = mixture.family.bounds
        bounds = (low, high) if len(sides) == 1 else (low - high, high - low)
        sd = variance.sqrt().cpu().numpy()
        return Draws(
            frame.index, mean.cpu().numpy(), sd, bounds=bounds, extra={"supported": supported}
        )

    def average_effect(
        self,
        data: Any = None,
        *,
        target: str = "all",
        by: Any = None,
        scale: str = "difference",
        doses: Sequence[float] | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """The cross-fitted doubly robust average effect of each arm, or dose, against the control.

        Args:
            data: Logged rows; by default the fitted ones.
            target: Average over `"all"`, the `"treated"`, the `"control"` or the `"overlap"`.
            by: A pre-treatment column, or a Series on the data's index, for a row per group.
            scale: `"difference"` or `"ratio"` of the means.
            doses: For a continuous treatment, which doses; by default a spread of logged ones.
            prob: The interval's mass.
        """
        return self._average_effect(data, target, by, scale, doses).table(prob)

    def _average_effect(
        self,
        data: Any = None,
        target: str = "all",
        by: Any = None,
        scale: str = "difference",
        doses: Any = None,
    ) -> Draws:
        treatments = self._treatments
        require_choice(target, self._targets, "target")
        require_choice(scale, ("difference", "ratio"), "scale")
        actions, index = treatments.listed(doses, with_control=False)

        def compute() -> Draws:
            rows, groups = self._rows(data), None
            if by is not None:
                codes, labels = read_groups(rows.frame, rows.keep, by, self._schema.roles)
                groups = Groups(torch.from_numpy(codes).to(self.device), labels)
            baseline = treatments.read(None, "control")
            return average_effects(
                self._nuisance(rows), actions, baseline, index, target, groups, scale == "ratio"
            )

        # Groups can be small enough to describe one subject, so they are never stored.
        return (
            self._summary(data, ("average_effect", target, scale, tuple(index)), compute)
            if by is None
            else compute()
        )

    def average_outcome(
        self, data: Any = None, *, doses: Sequence[float] | None = None, prob: float = 0.95
    ) -> pd.DataFrame:
        """The doubly robust mean outcome if everyone got each arm, or each dose.

        `model_only` is the share of an estimate that no comparable logged row corrects.
        """
        return self._average_outcome(data, doses).table(prob)

    def _average_outcome(self, data: Any = None, doses: Any = None) -> Draws:
        actions, index = self._treatments.listed(doses, with_control=True)

        def compute() -> Draws:
            return average_outcomes(self._nuisance(self._rows(data)), actions, index)

        draws = self._summary(data, ("average_outcome", tuple(index)), compute)
        low, high = self._mixture.family.bounds
        return replace(draws, estimate=draws.estimate.clip(low, high), bounds=(low, high))

    def score(self, data: Any, y: None = None) -> float:
        """How much of the mean squared effect the estimates explain on held-out rows.

        It is the drop in squared error against doubly robust scores, from predicting no effect to
        predicting `effect`. The scores come from default models cross-fitted on these rows alone.
        """
        rows, pilot = self._held_out(data)
        models, yardstick = pilot or self._fitted.models, self._yardstick(rows.log)
        log, treatments = models.logging.with_features(rows.log), self._treatments
        baseline, gains = treatments.read(None, "control"), []
        untreated = yardstick.scores(*baseline).value
        for action in treatments.listed(None, with_control=False)[0]:
            scores = yardstick.scores(*action).value - untreated
            effect = models.predict(log.given(*action)) - models.predict(log.given(*baseline))
            gains.append(
                float(log.weight @ (effect * (2 * scores - effect))[:, 0] / log.weight.sum())
            )
        return float(np.mean(gains))

    def _pilot(self) -> tuple[torch.Tensor, Models]:
        fitted, log = self._fitted, self._rows(None).log
        held = log.folds(2, np.random.default_rng(fitted.seed + 2)) == 0
        with self._working("searching on half of the rows") as bar:
            return held, fitted.learner.fit(
                log[~held], fitted.seed, None, "lean", self.n_jobs, bar
            )[0]
