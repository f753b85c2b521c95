"""Weights that make logged rows look like planned ones, in each way that a model may be wrong.

They are augmented minimax weights (Hirshberg and Wager; Kallus): inverse propensities, moved as
little as balances a set of features. Each feature is scaled to the error that it may carry, in
units of the residuals, so the imbalance that remains is the size of the bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from causal_ppl.frames.doses import Doses
from causal_ppl.frames.limits import MAX_ARMS
from causal_ppl.frames.log import Log
from causal_ppl.inference.assignment import action_features
from causal_ppl.inference.fitting.ridge import Ridge, indicators, likeliest_variance
from causal_ppl.inference.search.level_screening import Between, Term

# The error of a model across actions, in residual sds. The residuals may show more, never less.
AMPLITUDES = 0.3 * 2.0 ** np.arange(0, 6, 0.5)
EXACT = 1e3  # the scale of a feature that is to be balanced whatever it costs
CHEAP_CELLS = 20_000_000


def has_many_columns(log: Log) -> bool:
    """Shrinkage leaves a bias of about columns / rows, and the noise is 1 / sqrt(rows)."""
    return log.x.shape[1] ** 2 > len(log)


@dataclass(frozen=True)
class Balanced:
    weight: Tensor
    imbalance: Tensor  # in the features that all plans share, so it cancels between like plans
    own_imbalance: float  # its size in those of this plan


@dataclass(frozen=True)
class Balancer:
    """The features of one log.

    Confounding lines errors up with the imbalance, so covariates and levels are scaled for the
    worst case, in which any one set explains as much as the residuals hold.
    """

    log: Log
    doses: Doses | None
    terms: Sequence[Term]
    evenness: Tensor  # weights under which the action is independent of the covariates
    residual: Tensor  # (rows, outcomes), each of size one
    gains: Tensor  # the model's gain from each logged action, in the same units

    @cached_property
    def _mass(self) -> np.ndarray:
        """Each row's weight, with a total of one."""
        return (self.log.weight / self.log.weight.sum()).cpu().numpy()

    @cached_property
    def _base(self) -> np.ndarray:
        evenness = self.evenness.cpu().numpy()
        return evenness / (self._mass @ evenness)

    @cached_property
    def _rows(self) -> float:
        return 1 / (self._mass @ self._mass)

    def _amplitude(self, features: np.ndarray) -> float:
        """The likeliest size of the residuals along these features, for the worst outcome."""
        weight = self._mass * self._base
        weight = weight * weight.sum() / (weight @ weight)
        features = features - weight @ features / weight.sum()
        masses, axes = np.linalg.eigh(features.T * weight @ features)
        scores = self.residual.cpu().numpy().T * weight @ features @ axes
        variances = likeliest_variance(AMPLITUDES**2, scores, masses.clip(0))
        return float(variances.max(initial=AMPLITUDES[0] ** 2) ** 0.5)

    def _smooth_columns(self, log: Log, gains: Tensor) -> list[np.ndarray]:
        logged = self.gains[self.log.treated]
        spread = (logged - logged.mean(0)).square().mean(0).sqrt().clamp(min=1)
        scaled = ((gains - logged.mean(0)) / spread).cpu().numpy()
        return [
            action_features.absolute(self.doses, log),
            action_features.proportional(self.doses, log, scaled),
        ]

    @cached_property
    def _amplitudes(self) -> list[float]:
        return [*map(self._amplitude, self._smooth_columns(self.log, self.gains))]

    @cached_property
    def _option_amplitude(self) -> float:
        """How far single options may stray from the model."""
        if len(self.log.options) <= MAX_ARMS and self.doses is None:
            return EXACT
        option, errors = self.log.option.cpu().numpy(), self.residual.cpu().numpy().T
        tests = [Between.of(option, error) for error in errors]
        return max((max(test.share, 0) + test.sd for test in tests), default=0.0) ** 0.5

    def _action_columns(self, log: Log, gains: Tensor) -> np.ndarray:
        arms = torch.stack([log.treated, ~log.treated], 1).cpu().numpy()
        if self.doses is None and len(log.options) <= MAX_ARMS:
            return EXACT * arms
        pairs = zip(self._amplitudes, self._smooth_columns(log, gains), strict=True)
        smooth = (size * columns for size, columns in pairs)
        return np.column_stack([EXACT * arms, *smooth, gains.cpu().numpy()])

    def _option_columns(self, log: Log) -> list[sparse.csr_array]:
        options = indicators(log.option.cpu().numpy(), len(log.options), self._option_amplitude)
        return [options] if len(log.options) > 2 else []

    @cached_property
    def _ridge(self) -> Ridge:
        """Actions, covariates; then options, levels."""
        log = self.log
        x = log.x if has_many_columns(log) or log.x.numel() <= CHEAP_CELLS else log.x[:, :0]
        dense = np.column_stack([self._action_columns(log, self.gains), x.cpu().numpy()])
        levels = self._option_columns(log)
        for term in self.terms:
            present, codes = np.unique(np.append(term.codes(log), 0), return_inverse=True)
            levels.append(indicators(codes[:-1], len(present), (len(present) - 1) ** 0.5))
        width = sum(part.shape[1] for part in (dense, *levels))
        return Ridge(dense, levels, self._mass * self._base, np.full(width, 1 / self._rows))

    def toward(
        self, planned: Log, gains: Tensor, covered: Tensor, start: Tensor, is_near: bool
    ) -> Balanced:
        """Weights for the `covered` rows' planned actions, which have these `gains`.

        With `is_near`, rows count by how near their action is to their own planned one.
        """
        ridge, mass = self._ridge, self._mass * covered.cpu().numpy()
        target = ridge.sums(mass)
        dense, *levels = ridge.split(target)
        acted = mass @ self._action_columns(planned, gains)
        dense[: len(acted)] = acted
        for part, columns in zip(levels, self._option_columns(planned), strict=False):
            part[:] = mass @ columns
        own = np.zeros(0)
        if is_near:
            logged = action_features.relative(self.doses, self.log, planned)
            amplitude = self._amplitude(logged)
            own = amplitude * mass @ action_features.relative(self.doses, planned, planned)
            ridge = replace(
                ridge,
                dense=np.column_stack([amplitude * logged, ridge.dense]),
                precision=np.full(len(own) + len(target), 1 / self._rows),
            )
        weight, left = self._moved(ridge, np.concatenate([own, target]), start)
        return Balanced(weight, left[len(own) :], float(left[: len(own)].norm()))

    def purged(self, contrast: Tensor) -> Tensor:
        """Signed weights, moved until no covariate or level goes with them."""
        ridge = self._ridge
        acted = self._action_columns(self.log, self.gains).shape[1]
        dense = np.column_stack([np.full(len(self.log), EXACT), ridge.dense[:, acted:]])
        levels = ridge.levels[len(self._option_columns(self.log)) :]
        target = np.zeros(sum(part.shape[1] for part in (dense, *levels)))
        subjects = Ridge(dense, levels, self._mass, np.full(len(target), 1 / self._rows))
        return self._moved(subjects, target, contrast)[0]

    def _moved(self, ridge: Ridge, target: np.ndarray, start: Tensor) -> tuple[Tensor, Tensor]:
        """The weights, and the imbalance that they leave."""
        first = start.cpu().numpy()
        move = ridge.times(ridge.solve(target - ridge.sums(self._mass * first)))
        weight = first + move * ridge.weight / self._mass.clip(1e-300)
        left = target - ridge.sums(self._mass * weight)
        return torch.from_numpy(weight).to(start), torch.from_numpy(left).to(start)
