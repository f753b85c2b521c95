"""The diagnostics that both estimators offer, on the contrasts that each one supplies."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.base import Estimator, Rows
from causal_ppl.diagnostics import assignment, heterogeneity, sensitivity
from causal_ppl.diagnostics.contrasts import Contrast, Unavailable, by_group
from causal_ppl.frames.groups import read_groups
from causal_ppl.frames.table import as_names, listing
from causal_ppl.inference.estimation.estimates import Draws, Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.reporting import pages
from causal_ppl.reporting.report import Checks


class Diagnosed(Estimator):
    """An estimator that can say how far its answer may be trusted."""

    heterogeneity: Callable[..., pd.DataFrame]
    sensitivity: Callable[..., pd.DataFrame]

    def overlap(self, data: Any = None) -> pd.DataFrame:
        """Whether every kind of subject was logged with every action.

        Returns:
            A row per (`column`, `action`): each arm, each candidate and each cell of doses. `n`
            rows got it, and count as `ess` after weighting; `min_propensity` is their smallest
            chance of it, `clipped` how many weights were capped, and `pareto_k` the weights' tail.
            `unsupported` is the share of all subjects who almost never get it. `flagged` is true
            if that is over 2%, or if weighting leaves under a fifth of the rows.
        """
        return self._of_assignment(data, assignment.overlap)

    def balance(self, data: Any = None) -> pd.DataFrame:
        """How strongly each covariate goes with the action, before and after weighting.

        Returns:
            A row per (`treatment`, `covariate`). The `measure` is a standardised mean difference
            from the control for an arm, and a correlation for a dose or a candidate's feature.
            `flagged` is true where `after` is over 0.1 in size, and more than chance (`sd`) gives.
        """
        return self._of_assignment(data, assignment.balance)

    def _propensity_histogram(self, data: Any = None) -> pd.DataFrame | None:
        if self._schema.actions.arms is None:
            return None
        return self._of_assignment(data, assignment.propensity_histogram)

    def _of_assignment(
        self, data: Any, tabulate: Callable[[Nuisance, Any], pd.DataFrame]
    ) -> pd.DataFrame:
        def compute() -> pd.DataFrame:
            return tabulate(self._nuisance(self._rows(data)), self._schema)

        return self._summary(data, (tabulate.__name__,), compute)

    def _positions(self, names: Sequence[Hashable], argument: str) -> tuple[int, ...]:
        """The encoded columns of some covariates."""
        covariates = self._schema.covariates
        known = [rule.source for rule in covariates.rules]
        if not names or any(name not in known for name in names):
            raise ValueError(
                f"`{argument}` takes covariates of the model, not [{listing(names)}]. Use some of "
                f"{listing(known, 30)}."
            )
        return covariates.positions(names)

    def _heterogeneity(
        self,
        data: Any,
        covariates: Any,
        prob: float,
        key: tuple,
        contrasts: Callable[[], list[Contrast]],
    ) -> pd.DataFrame:
        names = as_names(covariates, "covariates")
        columns = None if covariates is None else self._positions(names, "covariates")

        def compute() -> Draws:
            if (count := len(self._rows(data).log)) < heterogeneity.MIN_ROWS:
                raise Unavailable(
                    f"A test of heterogeneity needs {heterogeneity.MIN_ROWS} rows, and has {count}."
                )
            features = self._schema.covariates.features
            return heterogeneity.heterogeneity(contrasts(), features, columns)

        draws = self._summary(data, ("heterogeneity", columns, *key), compute)
        return heterogeneity.by_check(draws.table(prob))

    def _sensitivity(
        self,
        data: Any,
        benchmark: Any,
        strengths: tuple[float, float],
        prob: float,
        key: tuple,
        effects: Callable[[], list[tuple[Contrast, Estimate]]],
    ) -> pd.DataFrame:
        sensitivity.check_strengths(cf_y=strengths[0], cf_d=strengths[1])
        named = None
        if benchmark is not None:
            listed = benchmark if isinstance(benchmark, list) else as_names(benchmark, "benchmark")
            groups = [as_names(group, "benchmark") for group in listed]
            named = {" + ".join(map(str, g)): self._positions(g, "benchmark") for g in groups}

        def compute() -> tuple[pd.DataFrame, pd.DataFrame]:
            return sensitivity.elements(effects(), self._schema.covariates, named)

        columns = None if named is None else tuple(named.values())
        elements = self._summary(data, ("sensitivity", columns, *key), compute)
        return sensitivity.bounds_table(*elements, *strengths, prob)

    def _subject_contrasts(self, data: Any) -> tuple[Rows, list[Contrast]]:
        """Rows, and the effects on them that a plot by covariate shows."""
        raise NotImplementedError

    def _effects_by(self, data: Any, by: Any) -> tuple[Draws, np.ndarray | None]:
        """Effects by group and, if the groups are cut from a number, their medians."""
        rows, contrasts = self._subject_contrasts(data)
        if by is None:
            x, predicted = rows.log.x.double(), contrasts[0].predicted
            relevance = ((predicted - predicted.mean()) @ x).abs() / x.std(0).clamp(min=1e-6)
            by = self._schema.covariates.features[int(relevance.argmax())].source
        codes, labels = read_groups(rows.frame, rows.keep, by, self._schema.roles)
        column = None if isinstance(by, pd.Series) else rows.frame[by][rows.keep]
        at = None
        if column is not None and column.dtype.kind in "iuf" and column.nunique() > 2:
            at = column.groupby(codes).median().to_numpy(float, na_value=np.nan)
        return by_group(contrasts, torch.from_numpy(codes).to(self.device), labels), at

    def _checks(self, data: Any, prob: float, **plan: Any) -> Checks:
        def attempt(check: Callable[..., pd.DataFrame], **how: Any) -> pd.DataFrame | Unavailable:
            try:
                return check(data, prob=prob, **how)
            except Unavailable as reason:
                return reason

        roles = self._schema.roles
        parts = [
            (roles.treatment, roles.propensity),
            (roles.candidate, roles.candidate_propensity),
            (roles.dose, roles.dose_propensity),
        ]
        return Checks(
            self.overlap(data),
            self._propensity_histogram(data),
            self.balance(data),
            attempt(self.heterogeneity),
            attempt(self.sensitivity, **plan),
            all(known is not None for column, known in parts if column is not None),
            self.notes_,
            self._choices(),
            prob,
        )

    def _store_summaries(self) -> None:
        checks: list[Callable[[], Any]] = [self.overlap, self._propensity_histogram, self.balance]
        for check in (*checks, self.heterogeneity, self.sensitivity):
            with suppress(Unavailable):
                check()

    def _choices(self) -> dict[str, object]:
        """What the fit used and chose, for a reader."""
        roles = self._schema.roles
        choices = {
            "Rows": f"{self.n_rows_:,}",
            "Covariates": listing(roles.covariates, 20),
            "Weights": roles.weights,
            "Clusters": roles.cluster,
        }
        if arms := self._schema.actions.arms:
            choices["Arms"] = f"{arms.source}: {listing(arms.labels, 20)}; the first is the control"
            choices["Propensity"] = "learned" if roles.propensity is None else "given"
        if doses := self._schema.actions.doses:
            kind = f"{len(doses.values)} levels" if doses.discrete else "continuous"
            choices["Dose"] = f"{doses.feature.source}: {kind}"
        return {name: value for name, value in choices.items() if value is not None}

    def _formula_text(self) -> str:
        return ""

    def _repr_html_(self) -> str:
        name = type(self).__name__
        if not self.__sklearn_is_fitted__():
            return pages.card(f"{name}, not fitted", {}, (), repr(self))
        return pages.card(name, self._choices(), self.notes_, self._formula_text())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}
