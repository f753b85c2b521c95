"""CTPM: whom to treat, with which candidate and at what dose."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch

from causal_ppl import partitions
from causal_ppl.base import Fitted, Rows
from causal_ppl.diagnosed import Diagnosed
from causal_ppl.diagnostics import posterior, recommendations
from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.diagnostics.pages import Report
from causal_ppl.diagnostics.report import policy_report
from causal_ppl.frames import plans
from causal_ppl.frames.actions import Actions
from causal_ppl.frames.doses import Doses
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.table import as_frame, as_names, listing, plain, require_choice
from causal_ppl.frames.treatments import read_dose, read_doses
from causal_ppl.inference.allocation import Allocator, Limits, flag_unsound
from causal_ppl.inference.curves import Curves, curves
from causal_ppl.inference.decider import Plan
from causal_ppl.inference.draws import Draws, Estimate
from causal_ppl.inference.evaluation import Assignment, Evaluator, shuffled
from causal_ppl.inference.menu import Offer
from causal_ppl.inference.nuisance import Learner, Nuisance, cross_fit
from causal_ppl.inference.strategy import PolicyModel, Procedure, Strategy, calibration
from causal_ppl.inference.synthesis import Recipe
from causal_ppl.models.doses import DOSE_LIKELIHOODS
from causal_ppl.models.families import choose_family
from causal_ppl.models.objective import Goal, Objective
from causal_ppl.models.policy import PolicyFactor

if TYPE_CHECKING:
    from xarray import DataTree

BUILT_IN_POLICIES = ("learned", "everyone", "best_constant", "random")
SCORE_SHARE = 0.2


@dataclass(frozen=True)
class Learned:
    """CTPM's own part of a fit."""

    strategy: Strategy
    policy_covariates: tuple[Hashable, ...]
    subject: Hashable | None


class CTPM(Diagnosed):
    """Learns a policy from a log, and estimates what it is worth.

    Args:
        covariates: Columns known before treatment.
        maximize: The objective, from `cp.Effect` and `cp.Cost` terms. Or give `minimize`.
        minimize: The objective, if lower is better.
        treatment: The column of arms. Several arms act as candidates. Leave it out if everyone
            got some dose or candidate.
        control: The untreated arm or, with no `treatment`, the dose that is the baseline.
        outcomes: Further columns to model, report and budget.
        dose: The column of doses, in their own units; ignored on control rows.
        dose_likelihood: `"beta"` or `"sigmoid"`.
        candidate: The column of logged candidate ids.
        candidate_features: The catalogue's columns to use; without them, ids alone.
        pair_features: Columns that describe a given subject-candidate pair.
        subject: With pairs, the column of subject ids; each subject gets at most one pair.
        policy_covariates: The only covariates that `recommend` reads; by default, all.
        propensity: The known P(not control), as a constant or a column, or a mapping by arm.
        dose_propensity: The logged dose's known probability or density, or `"uniform"`.
        candidate_propensity: The logged candidate's known probability, or `"uniform"`.
        weights: A column of sampling weights.
        cluster: A column of groups whose rows are not independent; by default, `subject`.
        estimator: `"doubly_robust"` or `"ipw"`.
        factors: `causal_ppl.models.PolicyFactor`s of your own, added to the chain.
        restarts: How many times to train the policy; held-out rows choose among them.
        random_state: The seed.
        n_jobs: How many folds or chains run at once, through joblib.
        device: Where torch computes.
        progress: Show a bar on work that takes over two seconds.

    Example:
        >>> import causal_ppl as cp
        >>> market = cp.datasets.make_market("simple", 2000)
        >>> profit = cp.Effect("revenue") - cp.Effect("cost")
        >>> policy = cp.CTPM(**market.roles, maximize=profit).fit(market.log)
        >>> int(policy.recommend(market.log, share=0.1).treat.sum())
        200
    """

    def __init__(
        self,
        *,
        covariates: Sequence[Hashable],
        maximize: Objective | None = None,
        minimize: Objective | None = None,
        treatment: Hashable | None = None,
        control: Any = None,
        outcomes: Sequence[Hashable] | None = None,
        dose: Hashable | None = None,
        dose_likelihood: str = "beta",
        candidate: Hashable | None = None,
        candidate_features: Sequence[Hashable] | None = None,
        pair_features: Sequence[Hashable] | None = None,
        subject: Hashable | None = None,
        policy_covariates: Sequence[Hashable] | None = None,
        propensity: Any = None,
        dose_propensity: Any = None,
        candidate_propensity: Any = None,
        weights: Hashable | None = None,
        cluster: Hashable | None = None,
        estimator: str = "doubly_robust",
        factors: Sequence[PolicyFactor] = (),
        restarts: int = 2,
        random_state: int | None = 0,
        n_jobs: int | None = None,
        device: str = "cpu",
        progress: bool = True,
    ) -> None:
        self.covariates = covariates
        self.maximize = maximize
        self.minimize = minimize
        self.treatment = treatment
        self.control = control
        self.outcomes = outcomes
        self.dose = dose
        self.dose_likelihood = dose_likelihood
        self.candidate = candidate
        self.candidate_features = candidate_features
        self.pair_features = pair_features
        self.subject = subject
        self.policy_covariates = policy_covariates
        self.propensity = propensity
        self.dose_propensity = dose_propensity
        self.candidate_propensity = candidate_propensity
        self.weights = weights
        self.cluster = cluster
        self.estimator = estimator
        self.factors = factors
        self.restarts = restarts
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device
        self.progress = progress

    def fit(self, data: Any, y: None = None, *, candidates: Any = None) -> Self:
        """Learn from a log. `candidates` is the catalogue: a row per candidate, indexed by id.

        A pilot is trained on two thirds of the rows, leaving the rest untouched for `evaluate`
        and for calibrating budgets. The final policy continues from it on all rows.
        """
        self._check_settings(candidates)
        goal = Goal.of(self.maximize, self.minimize, as_names(self.outcomes, "outcomes"))
        seed, acting = self._seed(), self._acting_covariates()
        schema, rows, notes = self._read_training(data, self._roles(goal), candidates)
        rows = _with_extras(rows, goal, self.subject)
        log, procedure = rows.log, self._procedure(schema, rows.log, goal, acting)
        held = log.folds(3, np.random.default_rng(seed + 2)) == 0
        with self._working("learning") as bar:
            pilot = procedure.fit(log[~held], seed, None, self.n_jobs, bar)
            notes += self._overlap_notes(schema, pilot.models, log)
            strategy = procedure.fit(log, seed + 3, pilot, self.n_jobs, bar)
            decider = replace(strategy.decider, calibration=calibration(pilot, log[held]))
        learned = Learned(replace(strategy, decider=decider), acting, self.subject)
        fingerprint = Fingerprint.of(rows.hashes)
        fitted = Fitted(
            schema,
            procedure.learner,
            strategy.models,
            fingerprint,
            seed,
            len(log),
            tuple(notes),
            learned,
        )
        return self._keep(fitted, rows, pilot=(held, pilot))

    def _check_settings(self, catalogue: Any) -> None:
        require_choice(self.dose_likelihood, tuple(DOSE_LIKELIHOODS), "dose_likelihood")
        require_choice(self.estimator, ("doubly_robust", "ipw"), "estimator")
        if not isinstance(self.restarts, Integral) or not 1 <= self.restarts <= 100:
            raise ValueError(f"`restarts` must be from 1 to 100, not {self.restarts!r}.")
        if not all(isinstance(factor, PolicyFactor) for factor in self.factors):
            raise TypeError("`factors` takes instances of causal_ppl.models.PolicyFactor.")
        given = {name for name, value in self.get_params(deep=False).items() if value is not None}
        given |= {"candidates"} if catalogue is not None else set()
        needs = {
            "candidates": "candidate",
            "candidate_features": "candidate",
            "candidate_propensity": "candidate",
            "dose_propensity": "dose",
            "subject": "pair_features",
        }
        for name, needed in needs.items():
            if name in given and needed not in given:
                raise ValueError(
                    f"`{name}` has no meaning without `{needed}`. Give both or neither."
                )
        if not given & {"treatment", "dose", "candidate"}:
            raise ValueError("Name what was done to subjects: `treatment`, `dose` or `candidate`.")
        if {"pair_features", "candidate"} <= given:
            raise ValueError(
                "With `pair_features` each row's candidate is given, and with `candidate` the "
                "policy chooses it. Use one of them."
            )
        if (
            "treatment" not in given
            and "control" in given
            and ("candidate" in given or "dose" not in given)
        ):
            raise ValueError(
                "Without `treatment`, `control` is a dose, and cannot go with `candidate`."
            )

    def _acting_covariates(self) -> tuple[Hashable, ...]:
        covariates = as_names(self.covariates, "covariates")
        chosen = (
            covariates
            if self.policy_covariates is None
            else as_names(self.policy_covariates, "policy_covariates")
        )
        if strangers := [name for name in chosen if name not in covariates]:
            raise ValueError(
                f"policy_covariates {listing(strangers)} must be among `covariates` too."
            )
        return chosen + as_names(self.pair_features, "pair_features")

    def _roles(self, goal: Goal) -> Roles:
        return Roles(
            covariates=as_names(self.covariates, "covariates")
            + as_names(self.pair_features, "pair_features"),
            outcomes=goal.outcomes,
            treatment=self.treatment,
            control=plain(self.control),
            dose=self.dose,
            candidate=self.candidate,
            candidate_features=as_names(self.candidate_features, "candidate_features"),
            weights=self.weights,
            cluster=self.subject if self.cluster is None else self.cluster,
            propensity=self.propensity,
            candidate_propensity=self.candidate_propensity,
            dose_propensity=self.dose_propensity,
        )

    def _procedure(
        self, schema: Schema, log: Log, goal: Goal, acting: tuple[Hashable, ...]
    ) -> Procedure:
        doses, covariates, control = schema.actions.doses, schema.covariates, None
        if self.treatment is None and self.control is not None and doses is not None:
            control = float(doses.encode(read_dose(self.control, self.dose)))
            if not doses.covers(torch.tensor([control], dtype=torch.float64)):
                raise ValueError(
                    f"control={self.control!r} is not a logged dose of {self.dose!r}. Use one like "
                    f"{listing(doses.values.tolist(), 20)}."
                )
        learner = Learner(
            Recipe(are_arms=self.candidate is None),
            tuple(choose_family(y, "auto", None).of(y) for y in log.y.T),
            doses,
            uniform_option=self.candidate_propensity == "uniform",
            uniform_dose=self.dose_propensity == "uniform",
        )
        columns = covariates.positions(acting)
        return Procedure(
            learner=learner,
            goal=goal,
            option_charges=plans.option_charges(
                [cost.amount for cost in goal.costs], schema.actions
            ),
            control_dose=control,
            columns=None if len(columns) == len(covariates.features) else columns,
            pair_columns=covariates.only(acting).positions(
                as_names(self.pair_features, "pair_features")
            ),
            dose_likelihood=self.dose_likelihood,
            factors=tuple(self.factors),
            doubly_robust=self.estimator == "doubly_robust",
            restarts=int(self.restarts),
        )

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
        return rows if data is None else _with_extras(rows, self._goal, self._fitted.extra.subject)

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
        if partitions.is_lazy(data):
            return partitions.allocate(data, allocator, self._without_rows()._subjects, tabulate)
        frame = as_frame(data)
        with self._working("recommending") as bar:
            subjects = self._subjects(frame)
            plan, worth = replace(allocator, bar=bar).plan(subjects)
        flag_unsound(decider, plan)
        return tabulate(frame.index, partitions.within_range(plan, subjects), worth)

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
            plan = _plan(strategy, log, prorated)
            flag_unsound(decider, plan)
            unlimited = (
                _plan(strategy, log, Limits.unlimited(strategy.decider))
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
            else self._summary(data, ("evaluate", *_limits_key(share, budget)), compute)
        )

    def curves(self, data: Any = None, *, prob: float = 0.95) -> Curves:
        """The objective and each outcome as the treated share grows, on held-out rows."""
        table, areas, reward, cost = self._curves(data)
        return Curves(table.table(prob), areas.table(prob), reward, cost)

    def _curves(self, data: Any = None) -> tuple[Draws, Draws, object, object]:
        Limits.of(self._strategy.decider, 1.0, None)  # refuses a log with no untreated baseline

        def compute() -> tuple[Draws, Draws, object, object]:
            rows, strategy, evaluator = self._trial(data)
            return curves(evaluator, _plan(strategy, rows.log, Limits.unlimited(strategy.decider)))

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
        plan = _plan(strategy, rows.log, Limits.of(decider, self._default_share, None))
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
        plan = _plan(strategy, rows.log, Limits.unlimited(strategy.decider))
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
            plan = _plan(strategy, rows.log, limits.scaled(len(rows.log) / rows.offered))
            value = evaluator.value(Assignment.of(plan))
            totals = torch.tensor([total.value for total in value.totals])
            objective = evaluator.objective(value.totals)
            contrast = Contrast.planned(evaluator, plan, self._goal.direction(totals))
            return [(contrast, objective if value.supported else objective.unbounded())]

        key = _limits_key(share, budget)
        return self._sensitivity(data, benchmark, (cf_y, cf_d), prob, key, effects)

    def _doses(self) -> Doses:
        if self._schema.actions.doses is None:
            raise ValueError("This needs a model that was fitted with `dose`.")
        return self._schema.actions.doses

    def _dose_shares(self, data: Any = None, share: Any = None, budget: Any = None) -> pd.DataFrame:
        doses, share = self._doses(), self._share(share, budget)
        limits = Limits.of(self._strategy.decider, share, budget)

        def compute() -> pd.DataFrame:
            log = self._rows(data).log
            return recommendations.dose_shares(log, _plan(self._strategy, log, limits), doses)

        return self._summary(data, ("dose_shares", *_limits_key(share, budget)), compute)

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
        posterior.check_size(draws)
        value = self._evaluate(data, self._share(share, budget), budget)
        export = posterior.Export(1, draws, np.random.default_rng(self._fitted.seed))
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


def _limits_key(share: Any, budget: Any) -> tuple:
    return share, tuple((budget or {}).items())


def _plan(strategy: Strategy, log: Log, limits: Limits) -> Plan:
    return Allocator(strategy.decider, strategy.offer, limits).plan(strategy.subjects(log))[0]


def _with_extras(rows: Rows, goal: Goal, subject: Hashable | None) -> Rows:
    frame = rows.frame if rows.keep.all() else rows.frame[rows.keep]
    extras = plans.row_extras(frame, [cost.amount for cost in goal.costs], subject)
    known = {
        **rows.log.known,
        **{key: value.to(rows.log.x.device) for key, value in extras.items()},
    }
    return replace(rows, log=replace(rows.log, known=known))
