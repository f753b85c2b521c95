"""Diagnostics, the ArviZ export and the report of a fitted CTPM."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.base import Rows
from causal_ppl.diagnostics import arviz_export
from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.inference.estimation.estimates import Draws, Estimate
from causal_ppl.inference.estimation.nuisance import Nuisance, cross_fit
from causal_ppl.inference.policy.allocation import Limits
from causal_ppl.inference.policy.evaluation import Assignment
from causal_ppl.queries.decisions import Decisions, limits_key, plan_for
from causal_ppl.reporting import recommendations
from causal_ppl.reporting.pages import Report
from causal_ppl.reporting.report import policy_report

if TYPE_CHECKING:
    from xarray import DataTree


class PolicyChecks(Decisions):
    """How far the plans and values of a fitted `CTPM` can be trusted."""

    def _share(self, share: float | None, budget: Any) -> float | None:
        """The share for a summary: the caller's, or a default if the objective needs a limit."""
        return self._default_share if share is None and not budget else share

    def _cross_fitted(self) -> Nuisance:
        """The logging policy alone, for overlap and balance: values come from the held-out rows."""
        fitted, log = self._fitted, self._rows(None).log
        learner, blind = replace(fitted.learner, families=()), replace(log, y=log.y[:, :0])
        with self._working("cross-fitting") as bar:
            crossed = cross_fit(blind, learner, None, fitted.seed + 1, self.n_jobs, bar)
        return replace(crossed, log=log)

    def _subject_contrasts(self, data: Any) -> tuple[Rows, list[Contrast]]:
        rows, strategy, evaluator = self._trial(data)
        plan = plan_for(strategy, rows.log, Limits.unlimited(strategy.decider))
        everyone = plan.treating(plan.priority.isfinite())
        return rows, [Contrast.planned(evaluator, everyone, strategy.decider.usual_worth)]

    def heterogeneity(
        self, data: Any = None, *, covariates: Sequence[Hashable] | None = None, prob: float = 0.95
    ) -> pd.DataFrame:
        """Whether the gain from the learned action differs between subjects as predicted.

        The gain is `recommend`'s `score`, the ranking is the policy's, and the rows are those of
        `evaluate`. Arguments and result are as for `NESTER.heterogeneity`.
        """
        return self._heterogeneity(
            data, covariates, prob, (), lambda: self._subject_contrasts(data)[1]
        )

    def sensitivity(
        self,
        data: Any = None,
        *,
        benchmark: Any = None,
        cf_y: float = 0.03,
        cf_d: float = 0.03,
        share: float | None = None,
        budget: Mapping[Hashable, float] | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """How far a confounder that was not measured could move the learned plan's objective.

        `data`, `share` and `budget` are as for `evaluate`; an objective that needs a limit gets a
        share of 0.2 by default. The rest is as for `NESTER.sensitivity`.
        """
        share = self._share(share, budget)
        limits = Limits.of(self._strategy.decider, share, budget)

        def effects() -> list[tuple[Contrast, Estimate]]:
            rows, strategy, evaluator = self._trial(data)
            plan = plan_for(strategy, rows.log, limits.scaled(len(rows.log) / rows.offered))
            value = evaluator.value(Assignment.of(plan))
            totals = torch.tensor([total.value for total in value.totals])
            objective = evaluator.objective(value.totals)
            contrast = Contrast.planned(evaluator, plan, self._goal.direction(totals))
            return [(contrast, objective if value.supported else objective.unbounded())]

        key = limits_key(share, budget)
        return self._sensitivity(data, benchmark, (cf_y, cf_d), prob, key, effects)

    def _dose_shares(self, data: Any = None, share: Any = None, budget: Any = None) -> pd.DataFrame:
        doses, share = self._doses(), self._share(share, budget)
        limits = Limits.of(self._strategy.decider, share, budget)

        def compute() -> pd.DataFrame:
            log = self._rows(data).log
            return recommendations.dose_shares(log, plan_for(self._strategy, log, limits), doses)

        return self._summary(data, ("dose_shares", *limits_key(share, budget)), compute)

    def _dose_gains(self, data: Any = None) -> Draws:
        def compute() -> Draws:
            return recommendations.dose_gains(self._subject_contrasts(data)[1][0], self._doses())

        return self._summary(data, ("dose_gains",), compute)

    def to_arviz(
        self,
        data: Any = None,
        *,
        share: float | None = None,
        budget: Mapping[Hashable, float] | None = None,
        draws: int = 1_000,
    ) -> "DataTree":
        """Bayesian-bootstrap draws of `evaluate`, as `value` by `policy` and `quantity`.

        A policy has no likelihood, so there is a posterior group only. A value with no finite
        interval has NaN draws. `data`, `share` and `budget` are as for `sensitivity`.
        """
        arviz_export.check_size(draws)
        value = self._evaluate(data, self._share(share, budget), budget)
        export = arviz_export.Export(1, draws, np.random.default_rng(self._fitted.seed))
        export.add_estimates("value", value, "policy", "quantity")
        return export.tree(inference="bootstrap")

    def report(
        self,
        data: Any = None,
        *,
        share: float | None = None,
        budget: Mapping[Hashable, float] | None = None,
        prob: float = 0.95,
    ) -> Report:
        """The plan's value in sentences, then the evidence. It displays, and has `save(path)`.

        `data`, `share` and `budget` are as for `sensitivity`.
        """
        share, doses = self._share(share, budget), None
        value = self.evaluate(data, share=share, budget=budget, prob=prob)
        if self._schema.actions.doses is not None:
            doses = self._dose_shares(data, share, budget), self._dose_gains(data).table(prob)
        ranks = not self._strategy.decider.forecaster.treats_everyone
        limits = [f"a share of {share:g}"] if share is not None else []
        limits += [
            f"a budget of {amount:,.10g} on {name}" for name, amount in (budget or {}).items()
        ]
        return policy_report(
            value,
            self.curves(data, prob=prob) if ranks else None,
            doses,
            self._goal,
            self._baseline_name,
            limits,
            self._checks(data, prob, share=share, budget=budget),
        )

    @property
    def _baseline_name(self) -> str:
        if self._schema.actions.arms is not None:
            return "treating nobody"
        roles = self._schema.roles
        return "the logged policy" if roles.control is None else f"{roles.dose} = {roles.control}"

    def _choices(self) -> dict[str, object]:
        goal, actions, decider = self._goal, self._schema.actions, self._strategy.decider
        choices = super()._choices()
        if actions.candidate is not None:
            choices["Candidates"] = f"{actions.candidate}: {len(actions.labels):,}"
        families = zip(goal.outcomes, self._fitted.models.outcomes, strict=True)
        return choices | {
            "Objective": f"{'maximise' if goal.sign > 0 else 'minimise'} {goal.objective!r}",
            "Baseline": self._baseline_name,
            "Outcomes": ", ".join(f"{name} ({model.family.name})" for name, model in families),
            "Estimator": "doubly robust" if decider.reads_gains else "inverse-propensity weighted",
            "Policy": (
                "the learned factors"
                if decider.learned
                else "the outcome models' gains; held-out rows did not back the learned factors"
            ),
        }

    def _store_summaries(self) -> None:
        self._evaluate(share=self._default_share)
        if not self._strategy.decider.forecaster.treats_everyone:
            self._curves()
        if self._schema.actions.doses is not None:
            self._dose_shares()
            self._dose_gains()
        super()._store_summaries()
