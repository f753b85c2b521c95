"""CTPM: whom to treat, with which candidate and at what dose."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch

from causal_ppl import frozen
from causal_ppl.base import Estimator, method
from causal_ppl.frames import plans
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.table import as_names, listing, plain, require_choice
from causal_ppl.frames.treatments import read_dose
from causal_ppl.inference.assignment.overlap import check_overlap
from causal_ppl.inference.assignment.propensities import fit_arms
from causal_ppl.inference.assignment.region import Region
from causal_ppl.inference.estimation.learner import Learner
from causal_ppl.inference.estimation.user_models import UserModels, note_shares
from causal_ppl.inference.fitted import FittedPolicy
from causal_ppl.inference.policy.learner import PolicyLearner
from causal_ppl.models.doses import DOSE_LIKELIHOODS
from causal_ppl.models.objective import Goal, Objective
from causal_ppl.models.policy import PolicyFactor
from causal_ppl.queries import decisions, out_of_core, policy_checks, repricing, rules, values
from causal_ppl.queries.analysis import Analysis, Split, Training
from causal_ppl.runtime import default_modes, progress_bar, taking_notes


class CTPM(Estimator):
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
        candidate_propensity: The logged candidate's or arm's chance given treatment, or
            `"uniform"`.
        weights: A column of sampling weights.
        cluster: A column of groups whose rows are not independent; by default, `subject`.
        missing: `"raise"`, or `"at_random"` to state that whether an outcome is missing depends on
            the covariates and the treatment alone, and adjust for it.
        estimator: `"doubly_robust"` or `"ipw"`.
        factors: `causal_ppl.models.PolicyFactor`s of your own, added to the chain.
        restarts: How many times to train the policy's factors, if they matter in decisions;
            held-out rows choose among them.
        outcome_model: A scikit-learn model of the outcome, given the covariates and the action.
            Doubly robust estimates blend it with ours, by their losses on unseen rows.
        propensity_model: A scikit-learn classifier of who is treated, blended in the same way.
        random_state: The seed.
        n_jobs: How many refits run at once, through joblib.
        device: Where torch computes. A change takes effect at the next `fit`.
        progress: Show a bar on work that takes over two seconds.

    Example:
        >>> import causal_ppl as cp
        >>> market = cp.datasets.make_market("simple", 2000)
        >>> profit = cp.Effect("revenue") - cp.Effect("cost")
        >>> policy = cp.CTPM(**market.roles, maximize=profit).fit(market.log)
        >>> int(policy.recommend(market.log, share=0.1).treat.sum())
        200
    """

    _tag = "CTPM"
    _card = method(policy_checks.card)
    _store_summaries = method(policy_checks.store_summaries)

    model_ = property(method(decisions.model))
    model_weight_ = property(method(decisions.model_weight))
    assignment_ = property(method(decisions.assignment))

    recommend = method(decisions.recommend)
    freeze = method(frozen.freeze)
    rules = method(rules.rules)
    spend = method(decisions.spend)
    evaluate = method(values.evaluate)
    curves = method(values.curves)
    dose_response = method(decisions.dose_response)
    embed = method(decisions.embed)
    score = method(values.score)
    heterogeneity = method(policy_checks.heterogeneity)
    sensitivity = method(policy_checks.sensitivity)
    to_arviz = method(policy_checks.to_arviz)
    report = method(policy_checks.report)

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
        missing: str = "raise",
        estimator: str = "doubly_robust",
        factors: Sequence[PolicyFactor] = (),
        restarts: int = 2,
        outcome_model: Any = None,
        propensity_model: Any = None,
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
        self.missing = missing
        self.estimator = estimator
        self.factors = factors
        self.restarts = restarts
        self.outcome_model = outcome_model
        self.propensity_model = propensity_model
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device
        self.progress = progress

    @default_modes()
    def fit(self, data: Any, y: None = None, *, candidates: Any = None) -> Self:
        """Learn from a log. `candidates` is the catalogue: a row per candidate, indexed by id.

        A first policy is trained on two thirds of the rows, leaving the rest untouched for
        `evaluate` and for calibrating budgets. The final policy continues from it on all rows.
        """
        self._check_settings(candidates)
        goal = Goal.of(self.maximize, self.minimize, as_names(self.outcomes, "outcomes"))
        seed, roles = self._seed(), self._roles(goal)
        table, roles, blocks = self._in_memory(data, roles)
        searches = 2 * len(goal.outcomes)
        with taking_notes() as notes, progress_bar("learning", self.progress, searches) as bar:
            schema, rows = self._read_training(table, roles, candidates)
            log, learner = rows.log, self._policy_learner(schema, rows.log, goal)
            held = log.folds(3, np.random.default_rng(seed + 2)) == 0
            whole = fit_arms(log, np.random.default_rng(seed + 4))
            check_overlap(schema, whole, log)
            # A curve in the propensity raised regret: it can stand in for a baseline network.
            whole = replace(whole, knots=())
            learner = replace(learner, learner=replace(learner.learner, whole=whole))
            first, policy = learner.fit(log, held, seed, bar)
            note_shares(policy.models.users, schema)
        acting = policy.decision.value_model.models
        fitted = FittedPolicy(
            schema,
            policy.models,
            Region.learn(policy.subjects(log).x, acting.outcomes[0].best),
            Fingerprint.of(rows.hashes, rows.total_hash),
            seed,
            rows.offered,
            tuple(notes),
            policy=policy,
        )
        split = Split(held, replace(fitted, models=first.models, policy=first))
        # Values come from the split, so only overlap and balance need cross-fitting.
        repeated = replace(learner.learner, families=(), whole=policy.models.logging)
        training = Training(rows, repeated, splits=1, holdout=split)
        self._fit = out_of_core.with_all_rows(Analysis(fitted, training, self.device), blocks)
        return self

    @default_modes()
    def reprice(
        self, *, maximize: Objective | None = None, minimize: Objective | None = None
    ) -> Self:
        """A copy that decides by other coefficients and known costs, with no refit.

        The objective may use any outcome that was modelled, those in `outcomes` too.
        """
        fit = repricing.repriced(self._analysis, Goal.of(maximize, minimize))
        other = copy(self)
        other.maximize, other.minimize, other._fit = maximize, minimize, fit
        roles = fit.schema.roles
        other.outcomes = [name for name in roles.outcomes if not roles.follow_up(name)]
        return other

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
            "candidate_propensity": "treatment" if "treatment" in given else "candidate",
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
            propensity=copy(self.propensity),
            candidate_propensity=self.candidate_propensity,
            dose_propensity=self.dose_propensity,
            costs=tuple(cost.amount for cost in goal.costs),
            subject=self.subject,
            policy_covariates=self._acting_covariates(),
            follow_ups=tuple(filter(None, goal.follow_ups.values())),
            missing_at_random=self._missing_at_random(),
        )

    def _policy_learner(self, schema: Schema, log: Log, goal: Goal) -> PolicyLearner:
        doses, covariates, control = schema.actions.doses, schema.covariates, None
        if self.treatment is None and self.control is not None and doses is not None:
            control = float(doses.encode(read_dose(self.control, self.dose)))
            if not doses.covers(torch.tensor([control], dtype=torch.float64)):
                raise ValueError(
                    f"control={self.control!r} is not a logged dose of {self.dose!r}. Use one like "
                    f"{listing(doses.values.tolist(), 20)}."
                )
        users = UserModels.of(self.outcome_model, self.propensity_model, schema)
        acting = self._acting_covariates()
        columns = covariates.positions(acting)
        return PolicyLearner(
            learner=replace(Learner.default(schema, log), users=users),
            goal=goal,
            option_charges=plans.option_charges(schema.roles.costs, schema.actions),
            control_dose=control,
            columns=None if {*covariates.sources} <= {*acting} else columns,
            pair_columns=covariates.only(acting).positions(
                as_names(self.pair_features, "pair_features")
            ),
            dose_likelihood=self.dose_likelihood,
            factors=tuple(self.factors),
            doubly_robust=self.estimator == "doubly_robust",
            restarts=int(self.restarts),
        )
