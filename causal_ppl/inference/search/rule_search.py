"""The grammar rule that adds rules: propose a pool, sweep it, move thresholds, retrain."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit, Start, fit_program
from causal_ppl.inference.search.outliers import surcharges, without_wild_residuals
from causal_ppl.inference.search.rule_prior import RulePrior, cost_of
from causal_ppl.inference.search.rule_proposals import Proposer
from causal_ppl.inference.search.rule_sampler import RuleSampler, marginalise
from causal_ppl.inference.search.rule_screening import Screen
from causal_ppl.models.factors import Rule, is_effect
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.priors import Params
from causal_ppl.models.program import Program
from causal_ppl.models.rules import USUAL_SCALE, Rules

SWEEPS = 3  # of the sampler, in each round


def rule_weights(fit: Fit) -> dict[Rule, float]:
    values = fit.program.unpack(fit.mean)
    return {
        rule: weight
        for node in fit.program.addends
        if isinstance(node, Rules)
        for rule, weight in zip(node.rules, values[node]["weight"].tolist(), strict=True)
    }


def rule_scales(weights: Mapping[Rule, float]) -> tuple[float, float]:
    """The prior scales of baseline and of effect rules, from the weights found so far."""
    baseline, effect = ([w for t, w in weights.items() if is_effect(t) == side] for side in (0, 1))
    shared = (2 * USUAL_SCALE**2 + sum(w * w for w in baseline)) / (2 + len(baseline))
    return shared**0.5, ((shared + sum(w * w for w in effect)) / (2 + len(effect))) ** 0.5


def with_rules(
    fit: Fit,
    weights: Mapping[Rule, float],
    scales: tuple[float, float] | None = None,
    base_model: Program | None = None,
) -> tuple[Program, Start]:
    """The fit's base model plus these rules, baseline rules first, and where to start it."""
    start = fit.start
    nodes: dict[Primitive, Params] = {}
    for side, scale in enumerate(scales or rule_scales(weights)):
        if rules := [rule for rule in weights if is_effect(rule) == side]:
            values = torch.tensor([weights[rule] for rule in rules], dtype=torch.float64)
            nodes[Rules(rules=rules, scale=scale)] = {"weight": values}
    return (base_model or fit.program.base_model).plus(*nodes), replace(
        start, mean={**start.mean, **nodes}
    )


@dataclass(frozen=True)
class RuleSearch:
    """Searches the rules of any base model on one likelihood."""

    likelihood: Likelihood
    proposer: Proposer
    cost_scale: float

    @property
    def screen(self) -> Screen:
        return self.proposer.screen

    def scored(self, fit: Fit) -> Fit:
        """The fit with its structural cost."""
        cost = sum(node.cost for node in fit.program.nodes) + cost_of(
            fit.program.rules, self.screen.knots
        )
        return replace(fit, cost=self.cost_scale * cost)

    def step(
        self,
        fit: Fit,
        rng: np.random.Generator,
        greedy: bool,
        offered: Sequence[Rule] = (),
    ) -> tuple[Fit, list[tuple[Rule, ...]]]:
        """One round, over the `offered` rules or else new proposals.

        Returns the new fit, and the set of rules after each sweep.
        """
        likelihood = self.likelihood
        value = jacobians.values(fit.program, fit.mean, likelihood)
        clipped = without_wild_residuals(likelihood, value, fit.noise)
        score, information = clipped.score(value, fit.noise)
        weights = rule_weights(fit)
        proposed = offered or self.proposer.propose(list(weights), score, information, rng)
        pool = {**dict.fromkeys(proposed, 0.0), **weights}
        if not pool:
            return self.scored(fit), [()]
        program, start = with_rules(fit, pool, rule_scales(weights))
        flat, precision = (vector.to(value) for vector in start.vectors(program, rng))
        rules, kept = program.rules, program.size - len(pool)

        def blocks() -> Iterator[tuple[slice, Tensor]]:
            for rows, inputs in likelihood.batches(program.size):
                yield rows, jacobians.jacobian(program, flat, inputs)

        # The normal equations leave their blocks in units of the noise.
        cached, root = [*blocks()] if likelihood.is_cached else [], information.sqrt()
        gradient, curvature = jacobians.normal_equations(
            cached or blocks(), clipped, value, fit.noise
        )
        scaled = cached or ((rows, block.mul_(root[rows].to(block))) for rows, block in blocks())
        factor = jacobians.factorised(curvature, precision)
        matrix, vector, base, response = marginalise(factor, gradient + curvature @ flat, kept)
        prior = RulePrior(rules, self.screen.knots)
        sweep = RuleSampler(matrix, vector, precision[kept:].cpu().numpy(), prior, self.cost_scale)
        for position, rule in enumerate(rules):
            if rule in weights:
                sweep.toggle(position)
        sweep.surcharge = surcharges(sweep, response, scaled, score / root)
        sets = []
        for _ in range(SWEEPS):
            sweep.run(rng, greedy)
            sets.append(tuple(rules[position] for position in sweep.members))
        if not weights and not sets[-1]:
            return self.scored(fit), sets

        if likelihood.family.is_quadratic and fit.program.is_linear:
            # The expansion is exact here, so its solution is the place to go on from.
            solution = torch.from_numpy(sweep.vector * sweep.active).to(flat)
            mean = base - response @ solution
            fit = replace(fit, program=program.base_model, mean=mean, precision=precision[:kept])
            chosen = dict(zip(sets[-1], solution[sweep.members].tolist(), strict=True))
            fit = self._refit(fit, self._moved(fit, chosen, rng), rng, steps=1)
        else:
            fit = self._refit(fit, {rule: weights.get(rule, 0.0) for rule in sets[-1]}, rng, 2)
            moved = self._moved(fit, rule_weights(fit), rng)
            fit = fit if set(moved) == set(sets[-1]) else self._refit(fit, moved, rng, steps=1)
        return self.scored(fit), [*sets[:-1], fit.program.rules]

    def _refit(
        self, fit: Fit, weights: dict[Rule, float], rng: np.random.Generator, steps: int
    ) -> Fit:
        program, start = with_rules(fit, weights)
        return fit_program(program, self.likelihood, rng, start, steps)

    def _moved(
        self, fit: Fit, weights: dict[Rule, float], rng: np.random.Generator
    ) -> dict[Rule, float]:
        if not any(
            f.is_test and len(self.screen.knots.get(f.column, ())) > 1 for t in weights for f in t
        ):
            return weights
        program, start = with_rules(fit, weights)
        flat = start.vectors(program, rng)[0].to(fit.mean)
        value = jacobians.values(program, flat, self.likelihood)
        clipped = without_wild_residuals(self.likelihood, value, fit.noise)
        return self.screen.move_thresholds(weights, *clipped.score(value, fit.noise), rng)
