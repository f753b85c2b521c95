"""The one program trainer: damped Gauss-Newton, with scales tuned by the marginal likelihood."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.fitting import jacobians
from causal_ppl.models.families import Noise
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.priors import Params
from causal_ppl.models.program import Program
from causal_ppl.runtime import CHUNK_CELLS

# Degrees of freedom of the Student prior that lets single columns stand out.
SPARSE_DF = 2.0
# Networks need some steps to find structure before the marginal likelihood may shrink them.
UNTUNED_STEPS = 6
# Past this many multiplications a step's curvature comes from a sample of the rows.
CURVATURE_WORK = 1e8
TOLERANCE = 0.1
NO_DAMPING = 0.2  # too slight to be worth a second factorisation
LIFT = 1.5
# From a random start, from a like program, from the same program, and after a slight change.
STEPS, WARM_STEPS, BRIEF_STEPS, LAST_STEPS = 30, 15, 4, 2


@dataclass(frozen=True)
class Fit:
    """A program with a Gaussian posterior.

    `loss` is minus the log marginal likelihood, `training_loss` minus the log likelihood, and
    `cost` minus the log prior of the program, all in nats.
    """

    program: Program
    mean: Tensor
    covariance: Tensor
    precision: Tensor  # of the prior
    noise: Noise
    loss: float
    training_loss: float
    cost: float = 0.0
    anchor: Tensor | None = None  # where the covariance was computed, if not at the mean

    @property
    def score(self) -> float:
        return self.loss + self.cost

    @property
    def start(self) -> Start:
        unpack = self.program.unpack
        return Start(unpack(self.mean), unpack(self.precision), self.noise)


@dataclass(frozen=True)
class Start:
    """Values to continue from, for the nodes that two programs share."""

    mean: Mapping[Primitive, Params] = field(default_factory=dict)
    precision: Mapping[Primitive, Params] = field(default_factory=dict)
    noise: Noise | None = None

    def vectors(self, program: Program, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        precision = program.prior_precision()
        mean = torch.empty_like(precision)
        for site in program.sites:
            if site.node in self.mean:
                mean[site.span] = self.mean[site.node][site.key].flatten()
            else:
                drawn = rng.normal(site.prior.start, site.prior.jitter, site.prior.shape)
                mean[site.span] = torch.tensor(drawn).flatten()
            if site.node in self.precision:
                precision[site.span] = self.precision[site.node][site.key].flatten()
        return mean, precision


def fit_program(
    program: Program,
    likelihood: Likelihood,
    rng: np.random.Generator,
    start: Start | None = None,
    steps: int = STEPS,
    tune: bool = True,
) -> Fit:
    """Train a program to its posterior mode. For a linear Normal program each step is exact."""
    start = start or Start()
    mean, precision = (vector.to(likelihood.y) for vector in start.vectors(program, rng))
    noise = start.noise or likelihood.first_noise()
    problem = _Problem(program, likelihood, exact=steps <= BRIEF_STEPS)
    fresh = any(site.prior.jitter and site.node not in start.mean for site in program.sites)
    untuned = UNTUNED_STEPS if fresh else 0
    linear = program.is_linear
    absorbed = len(likelihood) * sum(t.settings["leverage"] for t in program.tables.values())
    damping = 0.0 if linear else 30.0 if fresh else 1.0
    value = problem.values(mean)
    # With more rows, the gaps that decide between programs are wider too.
    tolerance = TOLERANCE * (1 if linear else 4) * np.clip(len(likelihood) / 1_000, 1, 5)
    best, stalled = np.inf, 0
    for step in range(steps):
        gradient, curvature, penalty_gradient, penalty_hessian = problem.expand(mean, value, noise)
        anchor = None if linear else mean
        factor = jacobians.factorised(curvature, precision)
        curvature.diagonal().add_(precision)
        gradient = gradient + penalty_gradient - precision * mean
        training_loss = -float(likelihood.log_prob(value, noise))
        energy = training_loss + problem.restraint(mean, precision)
        for _ in range(8):
            damped = factor
            if damping > NO_DAMPING or penalty_hessian is not None:
                matrix = (
                    curvature.clone() if penalty_hessian is None else curvature + penalty_hessian
                )
                matrix.diagonal().add_(damping)
                damped = torch.linalg.cholesky(matrix)
            trial = mean + torch.cholesky_solve(gradient[:, None], damped)[:, 0]
            trial_value = problem.values(trial)
            trial_loss = -float(likelihood.log_prob(trial_value, noise))
            if trial_loss + problem.restraint(trial, precision) <= energy + 1e-3:
                mean, value, training_loss, damping = trial, trial_value, trial_loss, damping / 3
                break
            damping = max(5 * damping, 3.0)
        covariance = torch.cholesky_inverse(factor)
        occam = factor.diagonal().log().sum() + (precision * mean**2 - precision.log()).sum() / 2
        loss = training_loss + float(occam) + sparsity_cost(program, precision)
        improved = loss < best - tolerance
        stalled = 0 if improved or step <= untuned else stalled + 1
        best = loss if step <= untuned else min(best, loss)
        if stalled >= (1 if linear else 4 if fresh else 2):
            break
        if tune:
            resolved = (1 - precision * covariance.diagonal()).clamp(1e-6, 1)
            noise = likelihood.fit_noise(value, noise, float(resolved.sum()) + absorbed)
            if step >= untuned:
                precision = _tuned(program, mean, precision, resolved)
    return Fit(program, mean, covariance, precision, noise, loss, training_loss, anchor=anchor)


class _Problem:
    """The penalised loss of one program on one likelihood, and its quadratic expansion."""

    def __init__(self, program: Program, likelihood: Likelihood, exact: bool) -> None:
        self.program, self.likelihood = program, likelihood
        self.penalised = any(type(n).penalty is not Primitive.penalty for n in program.nodes)
        enough = max(int(CURVATURE_WORK / max(program.size, 1) ** 2), 4 * program.size, 1_000)
        if exact:
            enough *= 5
        self.sample = None
        if len(likelihood) > 1.5 * enough and not program.is_linear:
            rows = likelihood.sample_order[:enough]
            self.sample = rows, likelihood.thinned(rows)
        # With few rows, what no parameter changes is worked out once for all steps.
        self.linear = None
        if likelihood.is_cached and len(likelihood) * max(program.size, 128) <= CHUNK_CELLS:
            self.linear = jacobians.linear_jacobian(program, likelihood.inputs)
            self.fixed = program.fixed.compute({}, likelihood.inputs).double() + likelihood.offset

    def values(self, flat: Tensor) -> Tensor:
        program, likelihood = self.program, self.likelihood
        if self.linear is None:
            return jacobians.values(program, flat, likelihood)
        flat = flat.to(self.linear)
        value = flat @ self.linear
        if not program.is_linear:
            value = value + program.trained.compute(program.unpack(flat), likelihood.inputs)
        return value + self.fixed

    def penalties(self, flat: Tensor) -> Tensor:
        inputs = self.likelihood.inputs
        penalties = self.program.penalties(self.program.unpack(flat.to(inputs.x)), inputs)
        assert penalties is not None
        return penalties.double()

    def restraint(self, flat: Tensor, precision: Tensor) -> float:
        """What the priors and the penalties add to the loss."""
        squares = precision @ flat**2
        return (
            float(squares + self.penalties(flat).square().sum() if self.penalised else squares) / 2
        )

    def expand(
        self, flat: Tensor, value: Tensor, noise: Noise
    ) -> tuple[Tensor, Tensor, Tensor | float, Tensor | None]:
        """Gradient and curvature of the likelihood, then of the penalties."""
        program, likelihood = self.program, self.likelihood
        if self.sample is None and self.linear is not None:
            block = slice(None), jacobians.jacobian(program, flat, likelihood.inputs, self.linear)
            gradient, curvature = jacobians.normal_equations([block], likelihood, value, noise)
        elif self.sample is None:
            gradient, curvature = jacobians.expansion(program, flat, likelihood, value, noise)
        else:
            rows, sample = self.sample
            curvature = jacobians.expansion(program, flat, sample, value[rows], noise)[1]
            gradient = jacobians.gradient(
                program, flat, likelihood, likelihood.score(value, noise)[0]
            )
        if not self.penalised:
            return gradient, curvature, 0.0, None
        rates = torch.autograd.functional.jacobian(self.penalties, flat, vectorize=True)
        return gradient, curvature, -self.penalties(flat) @ rates, rates.T @ rates


def _tuned(program: Program, mean: Tensor, precision: Tensor, resolved: Tensor) -> Tensor:
    """MacKay's fixed-point update of each tuned prior scale."""
    # In NumPy, whose calls on such short vectors take a tenth of the time.
    tuned, *others = torch.stack([precision, mean**2, resolved]).cpu().numpy()
    for site in program.sites:
        if not site.prior.tuned:
            continue
        slices = site.prior.shape[0] if site.prior.sparse else 1
        squares, counts = (v[site.span].reshape(slices, -1).sum(1) for v in others)
        shared, count = tuned[site.span].mean(), counts.sum()
        local = (SPARSE_DF + counts) / (SPARSE_DF + shared * squares)
        local = local / local.mean()
        # One less than the resolved count is the mode under a flat prior on the scale, never zero.
        wanted = max(count - LIFT, 0.3 * count) / (local @ squares + 1e-12)
        # Bounded moves keep a part that is still learning from being shrunk away.
        shared = min(max(min(max(wanted, shared / 4), shared * 4), 0.02), 1e5)
        tuned[site.span].reshape(slices, -1)[:] = shared * local[:, None]
    return torch.from_numpy(tuned).to(precision)


def sparsity_cost(program: Program, precision: Tensor) -> float:
    """Minus the log hyperprior of the columns' own scales."""
    cost, flat = 0.0, precision.cpu().numpy()
    for site in program.sites:
        if site.prior.tuned and site.prior.sparse:
            scales = flat[site.span].reshape(site.prior.shape[0], -1)[:, 0]
            cost -= SPARSE_DF / 2 * float(np.log(scales / scales.mean()).sum())
    return cost
