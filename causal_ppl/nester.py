"""NESTER: what a treatment does, and to whom, as a readable program."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import torch

from causal_ppl import partitions
from causal_ppl.base import Fitted, Rows
from causal_ppl.diagnosed import Diagnosed
from causal_ppl.diagnostics import posterior
from causal_ppl.diagnostics.contrasts import Contrast
from causal_ppl.diagnostics.findings import label
from causal_ppl.diagnostics.formulas import Formula, programs_table
from causal_ppl.diagnostics.pages import Report
from causal_ppl.diagnostics.report import effect_report
from causal_ppl.frames import limits
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.frames.groups import read_groups
from causal_ppl.frames.log import Log
from causal_ppl.frames.schema import Roles, Schema
from causal_ppl.frames.table import as_frame, as_names, plain, require_choice
from causal_ppl.frames.treatments import Treatments, is_continuous
from causal_ppl.inference import nuts
from causal_ppl.inference.averages import TARGETS, Groups, average_effects, average_outcomes
from causal_ppl.inference.draws import Draws
from causal_ppl.inference.mixture import Mixture
from causal_ppl.inference.nuisance import Learner, Models, Nuisance
from causal_ppl.inference.synthesis import Recipe
from causal_ppl.models.families import FAMILIES, choose_family
from causal_ppl.models.grammar import FIXED_PROGRAMS, Grammar, bind
from causal_ppl.models.likelihood import Likelihood, OutcomeModel
from causal_ppl.models.primitive import Primitive

if TYPE_CHECKING:
    from xarray import DataTree


class NESTER(Diagnosed):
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

    def heterogeneity(
        self,
        data: Any = None,
        *,
        treatment: Any = None,
        baseline: Any = None,
        covariates: Sequence[Hashable] | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """Whether effects differ between subjects as predicted, on rows that no search has seen.

        Args:
            data: New logged rows. By default the search is repeated on half of the fitted rows,
                and tested on the other half.
            treatment: One arm or dose. By default each arm, or the upper quartile of doses.
            baseline: By default the control or, for doses without one, their lower quartile.
            covariates: Those to project the effect on; by default up to 20 columns.
            prob: The interval's mass.

        Returns:
            Estimates indexed by (`check`, `treatment`, `term`), each with a two-sided `p_value`
            against zero and the value that was `predicted`. The checks are `rate` (its `qini` is
            the test to read), its `curve`, `calibration` and `projection`.
        """
        pairs = self._pairs(treatment, baseline)

        def contrasts() -> list[Contrast]:
            rows, pilot = self._held_out(data)
            nuisance = Nuisance.of(rows.log, pilot or self._fitted.models)
            return [Contrast.constant(name, nuisance, *pair) for name, pair in pairs.items()]

        return self._heterogeneity(data, covariates, prob, tuple(pairs.items()), contrasts)

    def _pairs(self, treatment: Any, baseline: Any) -> dict[Hashable, tuple[Any, Any]]:
        """Actions and their baseline, by name."""
        treatments, doses = self._treatments, self._schema.actions.doses
        if doses is None:
            arms = [treatments.control, *treatments.listed(None, with_control=False)[1]]
        else:
            place = torch.searchsorted(
                doses.shares.cumsum(0), doses.shares.new_tensor([0.25, 0.75])
            )
            low, high = doses.values[place if place[0] < place[1] else [0, -1]].tolist()
            baseline = low if baseline is None and self.control is None else baseline
            arms = [low if high == (treatments.control if baseline is None else baseline) else high]
        against = treatments.read(baseline, "control")
        pairs = {
            arm if baseline is None else f"{label(arm)} vs {label(baseline)}": (action, against)
            for arm in (arms if treatment is None else [plain(treatment)])
            if (action := treatments.read(arm, "treatment")) != against
        }
        if not pairs:
            raise ValueError(f"treatment={treatment!r} is the baseline itself. Choose another.")
        return pairs

    def _subject_contrasts(self, data: Any) -> tuple[Rows, list[Contrast]]:
        rows, pairs = self._rows(data), self._pairs(None, None)
        nuisance = self._nuisance(rows)
        return rows, [Contrast.constant(name, nuisance, *pair) for name, pair in pairs.items()]

    def sensitivity(
        self,
        data: Any = None,
        *,
        benchmark: Any = None,
        cf_y: float = 0.03,
        cf_d: float = 0.03,
        target: str = "all",
        doses: Sequence[float] | None = None,
        prob: float = 0.95,
    ) -> pd.DataFrame:
        """How far a confounder that was not measured could move each `average_effect`.

        Args:
            data: Logged rows; by default the fitted ones.
            benchmark: Covariates, or lists of them, whose strength the confounder is to have. By
                default, three of the strongest.
            cf_y: The share of the outcome's residual variance that the `given` confounder explains.
            cf_d: The share of the weights' variance that it explains.
            target: As for `average_effect`.
            doses: As for `average_effect`.
            prob: The interval's mass.

        Returns:
            A row per (`treatment`, `confounder`). The effect lies from `bound_lower` to
            `bound_upper`; `lower` and `upper` add sampling error, and `holds` says that they
            exclude zero. With `cf_y` and `cf_d` both at `robustness` the bound reaches zero, and at
            `robustness_interval` its interval does.
        """
        require_choice(target, self._targets, "target")
        actions, index = self._treatments.listed(doses, with_control=False)
        baseline = self._treatments.read(None, "control")

        def effects() -> list[tuple[Contrast, Any]]:
            nuisance = self._nuisance(self._rows(data))
            contrasts = [
                Contrast.constant(name, nuisance, action, baseline, target)
                for name, action in zip(index, actions, strict=True)
            ]
            return [(contrast, contrast.mean()) for contrast in contrasts]

        return self._sensitivity(data, benchmark, (cf_y, cf_d), prob, (target, *index), effects)

    def to_arviz(
        self, data: Any = None, *, program: int = 0, draws: int = 1_000, max_rows: int = 2_000
    ) -> "DataTree":
        """One program's posterior, prior, predictive draws and log likelihood, for ArviZ.

        The posterior also holds bootstrap draws of `average_effect` and, beside them, the
        program's own `program_effect`. A Laplace fit has one chain and the attribute `pareto_k`;
        NUTS has its chains and `sample_stats`.

        Args:
            data: Logged rows for the groups with a value per row; by default the fitted ones. A
                loaded model leaves those groups out unless it is given `data`.
            program: Which row of `programs_`, for `arviz.compare`.
            draws: How many draws of a Laplace fit.
            max_rows: A larger table is sampled down to this many rows, the same for each program.
        """
        mixture, treatments = self._mixture, self._treatments
        require_choice(program, range(len(mixture.members)), "program")
        posterior.check_size(draws, max_rows)
        fit, check = mixture.best, {}
        if program:
            fit = posterior.member_fit(mixture, int(program), self._likelihood)
            check = {"pareto_k": posterior.laplace_k(fit, self._likelihood)}
        elif mixture.chains is None:
            check = {"pareto_k": self._laplace_k()}
        seed = self._fitted.seed
        sampled = posterior.ProgramDraws.of(mixture, fit, self._schema.names, draws, seed)
        sampled.export.add_estimates("average_effect", self._average_effect(data), "treatment")
        if data is not None or self._state.rows is not None:
            rows = self._rows(data)
            chosen = rows.log.shuffle(np.random.default_rng(seed))[:max_rows].sort().values
            log = self._training_log[chosen] if data is None else rows.log[chosen]
            log = log if data is None else self._fitted.models.logging.with_features(log)
            actions, index = treatments.listed(None, with_control=False)
            sampled.add_effects(log, actions, treatments.read(None, "control"), index)
            sampled.add_rows(log, rows.frame.index, np.flatnonzero(rows.keep)[chosen.cpu().numpy()])
        return sampled.export.tree(inference="laplace" if check else "nuts", **check)

    def _laplace_k(self) -> float:
        def compute() -> float:
            if self._mixture.chains is not None:
                return np.nan
            return posterior.laplace_k(self._mixture.best, self._likelihood)

        return self._summary(None, ("laplace_k",), compute)

    def report(self, data: Any = None, *, prob: float = 0.95) -> Report:
        """The finding in sentences, then the evidence. It displays, and has `save(path)`."""
        has_doses = self.treatment_type_ == "continuous"
        return effect_report(
            self.average_effect(data, prob=prob),
            self.average_outcome(data, prob=prob) if has_doses else None,
            self.program_,
            self._treatments.control,
            self._laplace_k(),
            self._checks(data, prob),
        )

    def _choices(self) -> dict[str, object]:
        control = label(self._treatments.control)
        return super()._choices() | {
            "Treatment type": f"{self.treatment_type_}, against {control}",
            "Outcome": f"{self._schema.roles.outcomes[0]}: {self.family_} family",
            "Inference": "Laplace" if self._mixture.chains is None else "NUTS",
            "Programs averaged": len(self._mixture.members),
        }

    def _formula_text(self) -> str:
        return str(self.program_)

    def _store_summaries(self) -> None:
        for target in self._targets:
            self._average_effect(target=target)
        self._average_outcome()
        self._laplace_k()
        super()._store_summaries()
