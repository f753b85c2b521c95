"""Recommendations and their value from a fitted CTPM."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch

from causal_ppl.base import Rows
from causal_ppl.frames import plans
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.log import Log
from causal_ppl.frames.table import as_frame
from causal_ppl.frames.treatments import read_doses
from causal_ppl.inference.estimation.estimates import Draws
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.policy.action_values import Offer
from causal_ppl.inference.policy.allocation import Allocator, Limits, flag_unsound
from causal_ppl.inference.policy.curves import Curves, curves
from causal_ppl.inference.policy.decision_rule import Plan
from causal_ppl.inference.policy.evaluation import Assignment, Evaluator, shuffled
from causal_ppl.inference.policy.pyro_model import PolicyModel
from causal_ppl.inference.policy.trained_policy import Strategy
from causal_ppl.models.objective import Goal
from causal_ppl.queries import dask_frames
from causal_ppl.queries.checks import Diagnosed
from causal_ppl.reporting import recommendations

BUILT_IN_POLICIES = ("learned", "everyone", "best_constant", "random")

SCORE_SHARE = 0.2


@dataclass(frozen=True)
class Learned:
    """CTPM's own part of a fit."""

    strategy: Strategy
    policy_covariates: tuple[Hashable, ...]
    subject: Hashable | None


class Decisions(Diagnosed):
    """The plans and values of a fitted `CTPM`."""

    @property
    def _strategy(self) -> Strategy:
        return self._fitted.extra.strategy

    @property
    def _goal(self) -> Goal:
        return self._strategy.decider.goal

    @property
    def model_(self) -> PolicyModel:
        """The policy as a Pyro model: priors on its weights, and the objective as a factor."""
        rows = self._state.rows
        return PolicyModel(self._strategy, rows.log if rows else None)

    def _rows(self, data: Any) -> Rows:
        rows = super()._rows(data)
        return rows if data is None else with_extras(rows, self._goal, self._fitted.extra.subject)

    def _subjects(self, frame: pd.DataFrame) -> Log:
        """Only what is known before treatment."""
        schema, learned = self._schema, self._fitted.extra
        x, inside = schema.covariates.only(learned.policy_covariates).encode(frame)
        extras = plans.row_extras(
            frame, [cost.amount for cost in self._goal.costs], learned.subject
        )
        return replace(schema.subjects(x), known=extras | {"inside": torch.from_numpy(inside)}).to(
            self.device
        )

    def _offer(self, candidates: Any, doses: Any) -> tuple[Actions, Offer]:
        actions, offer = self._schema.actions, self._strategy.offer
        if doses is not None:
            if actions.doses is None:
                raise ValueError("`doses` needs a model that was fitted with `dose`.")
            offer = replace(
                offer, doses=actions.doses.encode(read_doses(doses, actions.doses.feature.source))
            )
        if candidates is None:
            return actions, offer
        offered, same = actions.restricted(candidates)
        charges = plans.option_charges([cost.amount for cost in self._goal.costs], offered)
        shares = self._fitted.models.logging.option.shares
        return offered, Offer.of(
            offered.options, same, actions.options, shares, charges, offer.doses
        )

    def recommend(
        self,
        data: Any,
        *,
        share: float | None = None,
        budget: Mapping[Hashable, float] | None = None,
        candidates: Any = None,
        doses: Sequence[float] | None = None,
    ) -> pd.DataFrame:
        """Whom to treat and how, on the index of `data`; lazily for a Dask frame.

        Args:
            data: Subjects. Only pre-treatment columns are read.
            share: The largest share of rows to treat.
            budget: The largest expected total of an outcome, or of `"cost"`, over these rows.
            candidates: A catalogue, or a list of ids or arms, to choose among.
            doses: The doses to choose among; by default a grid of logged ones.

        Returns:
            `treat`; the `candidate` and `dose` that treating the row would mean; the expected
            gain in the objective from that (`score`) and in each outcome (`effect_<outcome>`);
            `supported`; and `model_only`, true for a candidate that was never logged.
        """
        decider = self._strategy.decider
        actions, offer = self._offer(candidates, doses)
        allocator = Allocator(decider, offer, Limits.of(decider, share, budget))
        tabulate = partial(recommendations.plan_table, actions, offer, decider.goal)
        if dask_frames.is_lazy(data):
            return dask_frames.allocate(data, allocator, self._without_rows()._subjects, tabulate)
        frame = as_frame(data)
        with self._working("recommending") as bar:
            subjects = self._subjects(frame)
            plan, worth = replace(allocator, bar=bar).plan(subjects)
        flag_unsound(decider, plan)
        return tabulate(frame.index, dask_frames.within_range(plan, subjects), worth)

    def _trial(self, data: Any) -> tuple[Rows, Strategy, Evaluator]:
        """Held-out rows, the strategy that did not see them, and their scores."""
        rows, pilot = self._held_out(data)
        strategy = pilot or self._strategy
        nuisance = Nuisance.of(rows.log, strategy.models)
        return rows, strategy, Evaluator(nuisance, strategy.decider, strategy.offer.charges)

    def evaluate(
        self,
        data: Any = None,
        *,
        share: float | None = None,
        budget: Mapping[Hashable, float] | None = None,
        compare: Mapping[str, pd.DataFrame] | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """The value per subject of `recommend`'s plan, beside simple policies, on held-out rows.

        Args:
            data: New logged rows. By default, the pilot is evaluated on the third of the fitted
                rows that it did not see, with the budget prorated.
            share: As for `recommend`.
            budget: As for `recommend`.
            compare: Plans of your own by name, as frames like `recommend`'s on the data's index.
            prob: The interval's mass.

        Returns:
            Estimates indexed by (`policy`, `quantity`), with the weights' effective sample size
            `ess` and `pareto_k`. Where `supported` is false the interval is unbounded.
        """
        return self._evaluate(data, share, budget, compare).table(prob)

    def _evaluate(
        self, data: Any = None, share: Any = None, budget: Any = None, compare: Any = None
    ) -> Draws:
        limits = Limits.of(self._strategy.decider, share, budget)
        if taken := [name for name in compare or {} if name in BUILT_IN_POLICIES]:
            raise ValueError(
                f"The plan name {taken[0]!r} is used by `evaluate` itself. Choose another."
            )

        def compute() -> Draws:
            rows, strategy, evaluator = self._trial(data)
            log, decider, actions = rows.log, strategy.decider, self._schema.actions
            theirs = {
                name: Assignment(
                    *(
                        t.to(self.device)
                        for t in plans.read_plan(name, plan, rows.frame.index, rows.keep, actions)
                    )
                )
                for name, plan in (compare or {}).items()
            }
            prorated = limits.scaled(len(log) / rows.offered)
            plan = plan_for(strategy, log, prorated)
            flag_unsound(decider, plan)
            unlimited = (
                plan_for(strategy, log, Limits.unlimited(strategy.decider))
                if len(limits.amounts)
                else plan
            )
            ours = [
                Assignment.of(plan),
                Assignment.of(unlimited.treating(unlimited.priority.isfinite())),
                strategy.constants.best(decider, prorated, log),
                shuffled(plan, log.shuffle(np.random.default_rng(self._fitted.seed))),
            ]
            return evaluator.table(dict(zip(BUILT_IN_POLICIES, ours, strict=True)) | theirs)

        return (
            compute()
            if compare
            else self._summary(data, ("evaluate", *limits_key(share, budget)), compute)
        )

    def curves(self, data: Any = None, *, prob: float = 0.95) -> Curves:
        """The objective and each outcome as the treated share grows, on held-out rows."""
        table, areas, reward, cost = self._curves(data)
        return Curves(table.table(prob), areas.table(prob), reward, cost)

    def _curves(self, data: Any = None) -> tuple[Draws, Draws, object, object]:
        Limits.of(self._strategy.decider, 1.0, None)  # refuses a log with no untreated baseline

        def compute() -> tuple[Draws, Draws, object, object]:
            rows, strategy, evaluator = self._trial(data)
            return curves(
                evaluator, plan_for(strategy, rows.log, Limits.unlimited(strategy.decider))
            )

        return self._summary(data, ("curves",), compute)

    def dose_response(
        self, data: Any, *, doses: Sequence[float] | None = None, prob: float = 0.95
    ) -> pd.DataFrame:
        """Each subject's effect on each outcome at each dose, with that subject's candidate.

        Indexed by the data's index, then `dose` and `outcome`. These are the outcome models'
        estimates; `evaluate` gives ones that do not depend on those models being right.
        """
        self._doses()
        frame, strategy = as_frame(data), self._strategy
        subjects, decider = self._subjects(frame), strategy.decider
        plan = Allocator(decider, strategy.offer, Limits.unlimited(decider)).plan(subjects)[0]
        offer = self._offer(None, doses)[1]
        return recommendations.dose_response(
            decider, subjects.given(plan.option), offer, frame.index
        ).table(prob)

    def embed(self, data: Any) -> recommendations.Embeddings:
        """The policy's unit-length embeddings of these subjects, and of the candidates."""
        frame = as_frame(data)
        return recommendations.embeddings(
            self._strategy.decider, self._subjects(frame), frame.index, self._schema.actions
        )

    def score(self, data: Any, y: None = None) -> float:
        """The plan's objective on held-out rows, negated if it is minimised.

        The doubly robust scores come from default models cross-fitted on these rows alone. An
        objective that needs a limit is scored at a share of 0.2.
        """
        rows, strategy, _ = self._trial(data)
        decider = strategy.decider
        plan = plan_for(strategy, rows.log, Limits.of(decider, self._default_share, None))
        evaluator = Evaluator(
            self._yardstick(rows.log), replace(decider, reads_gains=True), strategy.offer.charges
        )
        return (
            decider.goal.sign
            * evaluator.objective(evaluator.value(Assignment.of(plan)).totals).value
        )

    @property
    def _default_share(self) -> float | None:
        free = self._goal.objective.is_linear or self._strategy.decider.forecaster.treats_everyone
        return None if free else SCORE_SHARE

    def _doses(self) -> Doses:
        if self._schema.actions.doses is None:
            raise ValueError("This needs a model that was fitted with `dose`.")
        return self._schema.actions.doses


def limits_key(share: Any, budget: Any) -> tuple:
    return share, tuple((budget or {}).items())


def plan_for(strategy: Strategy, log: Log, limits: Limits) -> Plan:
    return Allocator(strategy.decider, strategy.offer, limits).plan(strategy.subjects(log))[0]


def with_extras(rows: Rows, goal: Goal, subject: Hashable | None) -> Rows:
    frame = rows.frame if rows.keep.all() else rows.frame[rows.keep]
    extras = plans.row_extras(frame, [cost.amount for cost in goal.costs], subject)
    known = {
        **rows.log.known,
        **{key: value.to(rows.log.x.device) for key, value in extras.items()},
    }
    return replace(rows, log=replace(rows.log, known=known))
