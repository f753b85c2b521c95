"""CTPM's way from rows to a `TrainedPolicy`: outcome models, then the policy."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.cross_fitting import stack
from causal_ppl.inference.estimation.learner import Learner, Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.policy.action_values import (
    FEW_ACTIONS,
    SHORTLIST,
    ActionSet,
    ActionValueModel,
)
from causal_ppl.inference.policy.allocation.allocator import PRICE_LADDER, Allocator
from causal_ppl.inference.policy.allocation.limits import Limits
from causal_ppl.inference.policy.constant_actions import SUBJECTS, ConstantActions, survey_constants
from causal_ppl.inference.policy.decision_rule import DecisionRule
from causal_ppl.inference.policy.experience import Experience, Recorder
from causal_ppl.inference.policy.model_weight import FACTOR_SHARE, model_weight
from causal_ppl.inference.policy.outcome_models import FOLDS, JUDGED_ROWS, OutcomeLearner
from causal_ppl.inference.policy.spend_calibration import calibration
from causal_ppl.inference.policy.spend_curves import SpendCurve
from causal_ppl.inference.policy.trained_policy import TrainedPolicy, acting_view
from causal_ppl.inference.policy.training import LASSO, Trainer
from causal_ppl.models.families import Amount, Family
from causal_ppl.models.objective import Goal
from causal_ppl.models.policy import (
    DoseLikelihood,
    MatchingPrior,
    Policy,
    PolicyFactor,
    SubjectPrior,
)

HIDDEN = (128, 128)
VALIDATION_SHARE = 0.2
STERNER = 4.0  # with no outcome model to lean on, every other restart has this much more lasso
PROJECTED_ROWS = 100_000


@dataclass(frozen=True)
class PolicyLearner:
    """Everything about CTPM's training that does not depend on which rows it gets."""

    learner: Learner
    goal: Goal
    option_charges: Tensor
    control_dose: float | None
    columns: tuple[int, ...] | None
    pair_columns: tuple[int, ...]
    dose_likelihood: str
    factors: tuple[PolicyFactor, ...]
    doubly_robust: bool
    restarts: int

    def fit(
        self, log: Log, held: Tensor, seed: int, bar: tqdm | None
    ) -> tuple[TrainedPolicy, TrainedPolicy]:
        """A first policy that never sees the `held` rows, and its continuation on all rows."""
        rng, outcomes = np.random.default_rng(seed), self._outcome_learners(log)
        first, recorder, seen = self._first(log[~held], outcomes, rng, bar)
        trainer = Trainer(first.action_set, self.doubly_robust)
        unseen = recorder(log[held][: recorder.most_rows // 3], first.models)
        weight = self._model_weight(first.decision, first.action_set, unseen)
        rows = Experience.joined([seen, unseen])
        del seen, unseen
        decision = trainer.train(first.decision, rows, rng)
        del rows

        models, featured = self._continued(log, held, outcomes, first.models, rng, bar)
        value_model = self._value_model(models, featured, rng)
        action_set, subjects = self._action_set(log, models), acting_view(log, self.columns)
        constants = survey_constants(value_model, subjects, action_set, self.goal)[0]
        action_set = value_model.with_contenders(subjects, action_set, decision.usual_gradient)
        tested = self.learner.with_users(first.models, log[~held], seed)
        first = replace(first, models=stack(Nuisance.of(log[held], tested)).models[0])
        models = self.learner.with_users(models, log, seed).stacked_like(first.models)
        curves = calibration(first, log[held])
        decision = replace(
            decision, value_model=value_model, model_weight=weight, calibration=curves
        )
        return first, TrainedPolicy(models, decision, action_set, constants, self.columns)

    def _outcome_learners(self, log: Log) -> list[OutcomeLearner]:
        learners = [
            OutcomeLearner(column, family, self.learner.recipe)
            for column, family in enumerate(self.learner.families)
        ]
        is_reward = self.goal.gradient(torch.ones(self.goal.size)) > 0
        return [own if is_reward[own.column] else own.as_cost(log) for own in learners]

    def _first(
        self, log: Log, outcomes: list[OutcomeLearner], rng: np.random.Generator, bar: tqdm | None
    ) -> tuple[TrainedPolicy, Recorder, Experience]:
        logging, featured = self.learner.logging(log, rng)
        fold = log.folds(FOLDS, rng)
        fits = [
            own.cross_fitted(
                own.programs(featured, logging.parents, rng, bar=bar), featured, fold, rng
            )
            for own in outcomes
        ]
        models = Models(logging, tuple(whole for whole, _ in fits))
        action_set = self._action_set(log, models)
        value_model = self._value_model(models, featured, rng)
        subjects = acting_view(log, self.columns)
        decision, constants = self._untrained(value_model, subjects, action_set)
        action_set = value_model.with_contenders(subjects, action_set, decision.usual_gradient)
        recorder = Recorder(decision, action_set, self.columns, self.doubly_robust)
        most = 2 * recorder.most_rows // 3 // FOLDS
        rows = Experience.joined(
            [
                recorder(
                    log[fold == k][:most], Models(logging, tuple(parts[k] for _, parts in fits))
                )
                for k in fold.unique().tolist()
            ]
        )
        decision = self._trained(decision, rows, action_set, rng, bar)
        return TrainedPolicy(models, decision, action_set, constants, self.columns), recorder, rows

    def _trained(
        self,
        decision: DecisionRule,
        rows: Experience,
        action_set: ActionSet,
        rng: np.random.Generator,
        bar: tqdm | None,
    ) -> DecisionRule:
        """Some of the rows choose among restarts, and weigh the factors against the models."""
        trainer = Trainer(action_set, self.doubly_robust)
        order = torch.from_numpy(rng.permutation(len(rows)))
        count = max(1, int(VALIDATION_SHARE * len(rows)))
        unseen, seen, runs = rows[order[:count]], rows[order[count:]], []
        for restart in range(self.restarts):
            own = decision.policy
            sparsity = own.sparsity * (STERNER if restart % 2 and not self.doubly_robust else 1)
            policy = Policy(own.inputs, own.factors, own.hidden, sparsity)
            trained = trainer.train(replace(decision, policy=policy), seen, rng)
            runs.append(
                replace(trained, model_weight=self._model_weight(trained, action_set, unseen))
            )
            if bar is not None:
                bar.update(0)
            if (
                runs[0].model_weight > 1 - FACTOR_SHARE
            ):  # the factors count too little to repay more
                break
        return max(runs, key=lambda run: trainer.value(run, unseen))

    def _model_weight(
        self, decision: DecisionRule, actions: ActionSet, unseen: Experience
    ) -> float:
        return model_weight(decision, actions, unseen) if self.doubly_robust else 0.0

    def _continued(
        self,
        log: Log,
        held: Tensor,
        outcomes: list[OutcomeLearner],
        like: Models,
        rng: np.random.Generator,
        bar: tqdm | None,
    ) -> tuple[Models, Log]:
        logging, featured = self.learner.logging(log, rng)
        unseen, mixtures = like.logging.with_features(log[held][:JUDGED_ROWS]), []
        for own, first in zip(outcomes, like.outcomes, strict=True):
            programs = own.programs(featured, logging.parents, rng, first, bar)
            mixtures.append(own.continued(programs, featured, first, unseen, rng))
        return Models(logging, tuple(mixtures)), featured

    def _action_set(self, log: Log, models: Models) -> ActionSet:
        options, doses = log.options.cpu(), self.learner.doses
        shares, points = (
            models.logging.option.shares,
            doses.points if doses else options.new_zeros(1),
        )
        same = torch.arange(len(options))
        return ActionSet.of(options, same, options, shares, self.option_charges, points)

    def _value_model(self, models: Models, log: Log, rng: np.random.Generator) -> ActionValueModel:
        acting = models if self.columns is None else self._projected(models, log, rng)
        doses = len(self.learner.doses.points) if self.learner.doses else 1
        shortlist = max(SHORTLIST, FEW_ACTIONS // doses)
        # Outcome models draw up the list, so it stays whole where they have no part in the choice.
        finalists = shortlist // (1 + len(PRICE_LADDER)) if self.doubly_robust else None
        return ActionValueModel(acting, self.control_dose, shortlist, finalists)

    def _projected(self, models: Models, log: Log, rng: np.random.Generator) -> Models:
        """Models of the adjusted effects that read the policy covariates alone.

        Each row gets another row's action, so that the omitted covariates no longer confound.
        """
        log = log.sample(PROJECTED_ROWS, rng)
        log = replace(log, y=models.completed(log))
        first, second = log.shuffle(rng), log.shuffle(rng)
        swapped = log[first].given(log.option[second], log.dose[second])
        predicted, fitted = models.predict(swapped), models.predict(log)
        y = predicted + (log.y - fitted)[second]
        if models.logging.has_control:
            untreated = models.predict(swapped.given(0))
            y = y - untreated + untreated.mean(0)
        recipe, learners = self.learner.recipe, []
        for column, mixture in enumerate(models.outcomes):
            family: type[Family] = Family
            if mixture.zeros is not None:  # a cost, whose noise is in proportion to it
                noise = (log.y[:, column] / fitted[:, column]).nan_to_num(0.0, 0.0)
                y[:, column], family = predicted[:, column] * noise[second], Amount
            learners.append(OutcomeLearner(column, family.of(y[:, column]), recipe, mixture.zeros))
        seen = replace(self.learner, whole=None).logging(acting_view(log, self.columns), rng)[0]
        imagined = seen.with_features(
            replace(acting_view(swapped, self.columns), y=y, cluster=None)
        )
        return Models(seen, tuple(own.programs(imagined, seen.parents, rng) for own in learners))

    def _untrained(
        self, value_model: ActionValueModel, subjects: Log, action_set: ActionSet
    ) -> tuple[DecisionRule, ConstantActions]:
        """A decision rule that knows the scale of each quantity, and the best single actions."""
        goal, few = self.goal, subjects[:SUBJECTS]
        constants, units = survey_constants(value_model, few, action_set, goal)
        # An outcome's typical effect is at least the smallest that these rows could have shown.
        least = torch.full_like(units, 1e-4)
        pairs = zip(self.learner.families, few.y.T, strict=True)
        sizes = torch.stack([family.known_part(y) for family, y in pairs], 1).std(0)
        least[: len(sizes)] = sizes.cpu() / len(subjects) ** 0.5
        units = torch.maximum(units, least)
        sparsity, chain = LASSO * len(subjects) ** 0.5, self._chain(action_set)
        policy, flat = (
            Policy(subjects.x.shape[1], chain, HIDDEN, sparsity),
            (SpendCurve(),) * goal.size,
        )
        decision = DecisionRule(
            value_model, goal, policy, {}, goal.gradient(units), units, flat, self.pair_columns
        )
        if not goal.objective.is_linear:
            plain = replace(decision, policy=Policy(0, ()), params={"subject": torch.zeros(1, 1)})
            limits = Limits.of(plain, None if value_model.treats_everyone else 0.3, None)
            decision = replace(
                decision,
                usual_gradient=Allocator(plain, action_set, limits).prices(few, len(few)).gradient,
            )
        return decision, constants

    def _chain(self, action_set: ActionSet) -> list[PolicyFactor]:
        width = len(self.pair_columns) or action_set.options.shape[1] - 2
        factors: list[PolicyFactor] = [SubjectPrior()]
        if width:
            factors.append(MatchingPrior(features=width, pairs=bool(self.pair_columns)))
        if self.learner.doses:
            factors.append(DoseLikelihood(features=width, kind=self.dose_likelihood))
        return [*factors, *self.factors]
