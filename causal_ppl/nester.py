"""NESTER: what a treatment does, and to whom, as a readable program."""

from collections.abc import Hashable, Sequence
from copy import copy
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from causal_ppl.base import Estimator, method
from causal_ppl.frames import limits
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.follow_up import FollowUp
from causal_ppl.frames.instruments import instrumented
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.table import Table, as_frame, as_names, plain, require_choice
from causal_ppl.frames.treatments import Treatments, is_continuous
from causal_ppl.inference.assignment.overlap import check_overlap
from causal_ppl.inference.assignment.region import Region
from causal_ppl.inference.ensemble.searches import Recipe
from causal_ppl.inference.estimation.clear_effects import with_clear_effect
from causal_ppl.inference.estimation.complier_effects import with_strength
from causal_ppl.inference.estimation.complier_models import ComplierLearner, ComplierModels
from causal_ppl.inference.estimation.cross_fitting import refit_count
from causal_ppl.inference.estimation.learner import Learner, outcome_families
from causal_ppl.inference.estimation.recentring import recentred
from causal_ppl.inference.estimation.user_models import UserModels, note_shares
from causal_ppl.inference.fitted import Fitted
from causal_ppl.inference.fitting import nuts
from causal_ppl.models.family_names import FAMILIES
from causal_ppl.models.grammar import FIXED_PROGRAMS, Grammar, bind
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Primitive
from causal_ppl.queries import averages, effect_checks, effects, explanations, out_of_core, survival
from causal_ppl.queries.analysis import Analysis, Training
from causal_ppl.runtime import default_modes, progress_bar, taking_notes


class NESTER(Estimator):
    """Estimates treatment effects by searching for, and averaging over, programs.

    Args:
        treatment: The column of arms, or of doses.
        outcome: The column that the treatment may change.
        covariates: Columns known before treatment, including every common cause of treatment and
            outcome. A `category` dtype makes a coded column categorical.
        control: The reference arm or dose. Inferred for 0/1 and booleans; for doses, the median.
        propensity: The known P(not control), as a constant or a column, or a mapping by arm.
        weights: A column of sampling weights.
        cluster: A column of groups whose rows are not independent.
        event: A column that is 1 where `outcome` is the time of an event, and 0 where it is
            censored.
        horizon: With `event`, the time up to which effects are measured.
        measure: With `event`: `"rmst"`, the restricted mean time up to the horizon, or
            `"survival"`, the chance of no event by then.
        missing: `"raise"`, or `"at_random"` to state that whether an outcome is missing depends on
            the covariates and the treatment alone, and adjust for it.
        instrument: A column of two values that moves a two-arm treatment, and changes the outcome
            in no other way. Effects are then those on compliers, and `propensity` is its own.
        family: `"auto"`, `"normal"`, `"student"`, `"bernoulli"`, `"count"` or `"amount"`.
        treatment_type: `"auto"`, `"discrete"` or `"continuous"`.
        grammar: `"default"`, `"paper"`, or a `causal_ppl.models.Grammar`.
        max_depth: The most factors in a rule; in the paper's grammar, the depth of the tree.
        structural_cost: Multiplies the cost of structure. Above 1 gives shorter programs.
        program: `"tarnet"`, `"cfr"`, `"dragonnet"` or a primitive: fit it, and skip the search.
        inference: `"laplace"`, or `"nuts"` to sample the best program's posterior as well.
        outcome_model: A scikit-learn model of the outcome, given the covariates and the action.
            Doubly robust estimates blend it with ours, by their losses on unseen rows.
        propensity_model: A scikit-learn classifier of who is treated, blended in the same way.
        random_state: The seed.
        n_jobs: How many refits or chains run at once, through joblib.
        device: Where torch computes. A change takes effect at the next `fit`.
        progress: Show a bar on work that takes over two seconds.

    Example:
        >>> import causal_ppl as cp
        >>> study = cp.datasets.make_study("segments", 1000)
        >>> model = cp.NESTER(**study.roles).fit(study.data)
        >>> list(model.effect(study.data))
        ['estimate', 'sd', 'lower', 'upper', 'supported']
    """

    _tag = "NESTER"
    _card = method(effect_checks.card)
    _store_summaries = method(effect_checks.store_summaries)

    program_ = property(method(effects.program))
    programs_ = property(method(effects.programs))
    family_ = property(method(effects.family))
    treatment_type_ = property(method(effects.treatment_type))
    model_ = property(method(effects.model))

    effect = method(effects.effect)
    explain = method(explanations.explain)
    predict = method(effects.predict)
    average_effect = method(averages.average_effect)
    group_differences = method(averages.group_differences)
    average_outcome = method(averages.average_outcome)
    average_slope = method(averages.average_slope)
    survival_curves = method(survival.survival_curves)
    cross_fitted = method(averages.cross_fitted)
    score = method(averages.score)
    heterogeneity = method(effect_checks.heterogeneity)
    sensitivity = method(effect_checks.sensitivity)
    to_arviz = method(effect_checks.to_arviz)
    report = method(effect_checks.report)

    def __init__(
        self,
        *,
        treatment: Hashable,
        outcome: Hashable,
        covariates: Sequence[Hashable],
        control: Any = None,
        propensity: Any = None,
        weights: Hashable | None = None,
        cluster: Hashable | None = None,
        event: Hashable | None = None,
        horizon: float | None = None,
        measure: str = "rmst",
        missing: str = "raise",
        instrument: Hashable | None = None,
        family: str = "auto",
        treatment_type: str = "auto",
        grammar: str | Grammar = "default",
        max_depth: int = 5,
        structural_cost: float = 1.0,
        program: str | Primitive | None = None,
        inference: str = "laplace",
        outcome_model: Any = None,
        propensity_model: Any = None,
        random_state: int | None = 0,
        n_jobs: int | None = None,
        device: str = "cpu",
        progress: bool = True,
    ) -> None:
        self.treatment = treatment
        self.outcome = outcome
        self.covariates = covariates
        self.control = control
        self.propensity = propensity
        self.weights = weights
        self.cluster = cluster
        self.event = event
        self.horizon = horizon
        self.measure = measure
        self.missing = missing
        self.instrument = instrument
        self.family = family
        self.treatment_type = treatment_type
        self.grammar = grammar
        self.max_depth = max_depth
        self.structural_cost = structural_cost
        self.program = program
        self.inference = inference
        self.outcome_model = outcome_model
        self.propensity_model = propensity_model
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device
        self.progress = progress

    @default_modes()
    def fit(self, data: Any, y: None = None) -> Self:
        """Search and fit on a table of logged rows. `y` is ignored."""
        self._check_settings()
        seed, (table, roles, blocks) = self._seed(), self._in_memory(data, self._named_roles())
        fits = 1 + refit_count(len(table)) + nuts.CHAINS * (self.inference == "nuts")
        with taking_notes() as notes, progress_bar("searching", self.progress, fits) as bar:
            schema, rows = self._read_training(table, self._roles(roles, table))
            Treatments.of(schema).read(None, "control")
            is_plain = schema.roles.take_up is None
            learner = (Learner if is_plain else ComplierLearner)(
                self._recipe(schema),
                outcome_families(schema, rows.log, self.family, by_arm=is_plain),
                schema.actions.doses,
                users=UserModels.of(self.outcome_model, self.propensity_model, schema),
            )
            rng = np.random.default_rng(seed)
            logging, featured = learner.logging(rows.log, rng)
            advice = "; for an average effect consider target='overlap' or target='treated'"
            check_overlap(schema, logging, rows.log, advice * is_plain)
            models = learner.models(featured, logging, rng, is_main=True, bar=bar)
            models, learner = learner.with_users(models, rows.log, seed), learner.after(models)
            training: Training = Training(rows, learner, featured.propensity)
            if self.program is None or learner.users is not None or not is_plain:
                crossed = training.refits(seed, self.n_jobs, bar)
                models = models.stacked_like(crossed.models[0])
                note_shares(models.users, schema)
            if isinstance(models, ComplierModels):
                models = with_strength(models, crossed.comparable())
            mixture, featured = models.main, models.modelled(featured)
            if self.program is None:
                mixture = mixture.with_refits([refit.main for refit in crossed.models])
                mixture = recentred(models.with_main(mixture), crossed)
                mixture = with_clear_effect(mixture, crossed, Treatments.of(schema), featured)
            if self.inference == "nuts":
                likelihood = Likelihood.of(featured, featured.y[:, 0], mixture.family)
                chains = nuts.sample(mixture.best, likelihood, seed + 3, self.n_jobs, bar)
                nuts.warn_if_unmixed(chains)
                mixture = replace(mixture, chains=chains)
        fitted = Fitted(
            schema,
            models.with_main(mixture),
            Region.learn(rows.log.x, mixture.best),
            Fingerprint.of(rows.hashes, rows.total_hash),
            seed,
            rows.offered,
            tuple(notes),
        )
        self._fit = out_of_core.with_all_rows(Analysis(fitted, training, self.device), blocks)
        return self

    def _check_settings(self) -> None:
        require_choice(self.family, ("auto", *FAMILIES), "family")
        require_choice(self.treatment_type, ("auto", "discrete", "continuous"), "treatment_type")
        require_choice(self.inference, ("laplace", "nuts"), "inference")
        if not isinstance(self.program, Primitive | None):
            if self.instrument is not None:
                raise ValueError("With an instrument, `program` is the effect itself: a primitive.")
            require_choice(self.program, FIXED_PROGRAMS, "program")
        if not isinstance(self.max_depth, Integral) or self.max_depth < 1:
            raise ValueError(f"`max_depth` must be a whole number from 1, not {self.max_depth!r}.")
        limits.refuse_above(self.max_depth, limits.MAX_DEPTH, "levels of `max_depth`", "Lower it.")
        if not isinstance(self.structural_cost, Real) or not 0 <= self.structural_cost < np.inf:
            raise ValueError(
                f"`structural_cost` must be zero or more, not {self.structural_cost!r}."
            )

    def _named_roles(self) -> Roles:
        if self.treatment is None:
            raise ValueError("`treatment` must name a column.")
        follow_up = FollowUp.of(plain(self.outcome), self.event, self.horizon, self.measure)
        if follow_up and self.family != "auto":
            raise ValueError("A time to an event is modelled by its hazard. Leave `family` out.")
        return Roles(
            covariates=as_names(self.covariates, "covariates"),
            outcomes=(plain(self.outcome),),
            treatment=plain(self.treatment),
            control=plain(self.control),
            weights=self.weights,
            cluster=self.cluster,
            propensity=copy(self.propensity),
            follow_ups=(follow_up,) if follow_up else (),
            missing_at_random=self._missing_at_random(),
        )

    def _roles(self, roles: Roles, table: Table) -> Roles:
        """Those of the treatment depend on its values."""
        if self.instrument is not None:
            return instrumented(roles, table, plain(self.instrument))
        frame = as_frame(table, roles.columns)
        roles.check(frame)
        if is_continuous(frame[self.treatment], self.treatment_type):
            return replace(roles, treatment=None, dose=roles.treatment)
        return roles

    def _recipe(self, schema: Schema) -> Recipe:
        names = schema.names
        sources = [
            [feature.source for feature in side] for side in (names.covariates, names.action)
        ]
        grammar = self.grammar if isinstance(self.grammar, Grammar) else Grammar(self.grammar)
        grammar = replace(grammar, extra=tuple(bind(node, *sources) for node in grammar.extra))
        program = (
            bind(self.program, *sources) if isinstance(self.program, Primitive) else self.program
        )
        return Recipe(grammar, program, int(self.max_depth), float(self.structural_cost))
