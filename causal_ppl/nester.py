"""NESTER: what a treatment does, and to whom, as a readable program."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from causal_ppl import partitions
from causal_ppl.base import Estimator, Fitted
from causal_ppl.diagnostics.formulas import Formula, programs_table
from causal_ppl.frames import limits
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.groups import read_groups
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.table import as_frame, as_names, plain, require_choice
from causal_ppl.frames.treatments import Treatments, is_continuous
from causal_ppl.inference import nuts
from causal_ppl.inference.averages import TARGETS, Groups, average_effects, average_outcomes
from causal_ppl.inference.draws import Draws
from causal_ppl.inference.mixture import Mixture
from causal_ppl.inference.nuisance import Learner, Models
from causal_ppl.inference.synthesis import Recipe
from causal_ppl.models.families import FAMILIES, choose_family
from causal_ppl.models.grammar import FIXED_PROGRAMS, Grammar, bind
from causal_ppl.models.likelihood import Likelihood, OutcomeModel
from causal_ppl.models.primitive import Primitive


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
        family: `"auto"`, `"normal"`, `"student"`, `"bernoulli"` or `"count"`.
        treatment_type: `"auto"`, `"discrete"` or `"continuous"`.
        grammar: `"default"`, `"paper"`, or a `causal_ppl.models.Grammar`.
        max_depth: The most factors in a term; in the paper's grammar, the depth of the tree.
        structural_cost: Multiplies the cost of structure. Above 1 gives shorter programs.
        program: `"tarnet"`, `"cfr"`, `"dragonnet"` or a primitive: fit it, and skip the search.
        inference: `"laplace"`, or `"nuts"` to sample the best program's posterior as well.
        random_state: The seed.
        n_jobs: How many folds or chains run at once, through joblib.
        device: Where torch computes.
        progress: Show a bar on work that takes over two seconds.

    Example:
        >>> import causal_ppl as cp
        >>> study = cp.datasets.make_study("segments", 1000)
        >>> model = cp.NESTER(**study.roles).fit(study.data)
        >>> list(model.effect(study.data))
        ['estimate', 'sd', 'lower', 'upper', 'supported']
    """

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
        family: str = "auto",
        treatment_type: str = "auto",
        grammar: str | Grammar = "default",
        max_depth: int = 5,
        structural_cost: float = 1.0,
        program: str | Primitive | None = None,
        inference: str = "laplace",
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
        self.family = family
        self.treatment_type = treatment_type
        self.grammar = grammar
        self.max_depth = max_depth
        self.structural_cost = structural_cost
        self.program = program
        self.inference = inference
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.device = device
        self.progress = progress

    def fit(self, data: Any, y: None = None) -> Self:
        """Search and fit on a table of logged rows. `y` is ignored."""
        self._check_settings()
        seed, frame = self._seed(), as_frame(data)
        schema, rows, notes = self._read_training(frame, self._roles(frame))
        log, outcome = rows.log, rows.log.y[:, 0]
        family = choose_family(outcome, self.family, self.outcome).of(outcome)
        learner = Learner(self._recipe(schema), (family,), schema.actions.doses)
        Treatments.of(schema).read(None, "control")
        with self._working("searching") as bar:
            models, featured = learner.fit(log, seed, n_jobs=self.n_jobs, bar=bar)
            mixture = models.outcomes[0]
            if self.inference == "nuts":
                likelihood = Likelihood.of(featured, outcome, family)
                chains = nuts.sample(mixture.best, likelihood, seed + 3, self.n_jobs, bar)
                notes += nuts.complaints(chains)
                models = replace(models, outcomes=(replace(mixture, chains=chains),))
        notes += self._overlap_notes(schema, models, log)
        if mixture.capped:
            notes.append("The search stopped at its cap on expansions; a better program may exist.")
        fitted = Fitted(
            schema, learner, models, Fingerprint.of(rows.hashes), seed, len(log), tuple(notes)
        )
        return self._keep(fitted, rows, propensity=featured.propensity)

    def _check_settings(self) -> None:
        require_choice(self.family, ("auto", *FAMILIES), "family")
        require_choice(self.treatment_type, ("auto", "discrete", "continuous"), "treatment_type")
        require_choice(self.inference, ("laplace", "nuts"), "inference")
        if not isinstance(self.program, Primitive | None):
            require_choice(self.program, FIXED_PROGRAMS, "program")
        if not isinstance(self.max_depth, Integral) or self.max_depth < 1:
            raise ValueError(f"`max_depth` must be a whole number from 1, not {self.max_depth!r}.")
        limits.refuse_above(self.max_depth, limits.MAX_DEPTH, "levels of `max_depth`", "Lower it.")
        if not isinstance(self.structural_cost, Real) or not 0 <= self.structural_cost < np.inf:
            raise ValueError(
                f"`structural_cost` must be zero or more, not {self.structural_cost!r}."
            )

    def _roles(self, frame: pd.DataFrame) -> Roles:
        roles = Roles(
            covariates=as_names(self.covariates, "covariates"),
            outcomes=(plain(self.outcome),),
            treatment=plain(self.treatment),
            control=plain(self.control),
            weights=self.weights,
            cluster=self.cluster,
            propensity=self.propensity,
        )
        if self.treatment is None:
            raise ValueError("`treatment` must name a column.")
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
        fit, rows = self._mixture.best, self._state.rows
        log = rows and replace(rows.log, propensity=self._state.derived["propensity"])
        return OutcomeModel(fit.program, fit.precision, self._mixture.family, fit.noise, log)

    def effect(
        self, data: Any, treatment: Any = None, baseline: Any = None, *, prob: float = 0.95
    ) -> pd.DataFrame:
        """Each row's conditional mean effect of `treatment` against `baseline`.

        With two arms both may be left out. `baseline` defaults to the control. Returns `estimate`,
        `sd`, `lower`, `upper` and `supported` on the index of `data`, lazily for a Dask frame.
        """
        if partitions.is_lazy(data):
            score = partial(
                self._without_rows().effect, treatment=treatment, baseline=baseline, prob=prob
            )
            return partitions.map_rows(data, score)
        actions = [
            self._treatments.read(treatment, "treatment"),
            self._treatments.read(baseline, "control"),
        ]
        return self._per_row(as_frame(data), actions).table(prob)

    def predict(self, data: Any, treatment: Any = None, *, prob: float = 0.95) -> pd.DataFrame:
        """Each row's expected outcome under `treatment`; by default, under the row's own.

        The interval is for the mean, not for a single outcome. Columns are as for `effect`.
        """
        if partitions.is_lazy(data):
            return partitions.map_rows(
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
        mean, variance = mixture.moments(*sides)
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
        require_choice(
            target, TARGETS if self.treatment_type_ == "discrete" else ("all",), "target"
        )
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

    def _store_summaries(self) -> None:
        for target in TARGETS if self.treatment_type_ == "discrete" else ("all",):
            self._average_effect(target=target)
        self._average_outcome()
