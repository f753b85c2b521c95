"""Training and scoring the nodes that A* visits."""

import zlib
from dataclasses import dataclass, replace

import numpy as np
import torch

from causal_ppl.inference.fitting.gauss_newton import (
    BRIEF_STEPS,
    STEPS,
    WARM_STEPS,
    Fit,
    Start,
    fit_program,
    sparsity_cost,
)
from causal_ppl.inference.search.outliers import gain_from_outliers
from causal_ppl.inference.search.rule_prior import cost_of
from causal_ppl.inference.search.rule_search import (
    RuleSearch,
    rule_scales,
    rule_weights,
    with_rules,
)
from causal_ppl.models.factors import is_effect
from causal_ppl.models.grammar import Grammar, Setting
from causal_ppl.models.levels import Levels
from causal_ppl.models.operators import Add
from causal_ppl.models.program import Program
from causal_ppl.runtime import draw_seed

MANY_RULES = 14  # a network seldom overtakes a program that needed this many
HOPELESS = 0.02  # nats a row behind, from which neither more steps nor more rows make a winner

type Branch = tuple[str, ...]  # of the search: the parts of the base model that it starts from


@dataclass(frozen=True)
class Scorer:
    """Trains and scores programs. No result depends on which others were scored before it.

    Each program is offered the rules of the `reference` model, and is charged for what it gains
    over that model from outliers.
    """

    rules: RuleSearch
    grammar: Grammar
    setting: Setting
    seed: int
    reference: Fit | None = None
    branch: Branch = ()

    def rng(self, program: Program) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(repr(shape_of(program)).encode())])

    def train(self, program: Program, start: Start | None = None, steps: int = STEPS) -> Fit:
        """Fit a program, and choose among the reference's rules."""
        likelihood, rng, reference = self.rules.likelihood, self.rng(program), self.reference
        costly = steps > BRIEF_STEPS and not program.is_linear
        if costly and reference is not None and len(reference.program.rules) >= MANY_RULES:
            # Where rules explain much, look early at whether the rest of the training can pay.
            early = fit_program(program, likelihood, rng, start, steps // 3)
            fit = self._with_known_rules(early, rng)
            if fit.score > reference.score + HOPELESS * len(likelihood):
                return fit
            start, steps = early.start, steps - steps // 3
        return self._with_known_rules(fit_program(program, likelihood, rng, start, steps), rng)

    def _with_known_rules(self, fit: Fit, rng: np.random.Generator) -> Fit:
        known = self.reference.program.rules if self.reference else ()
        if not known or not self.grammar.has("terms"):
            return self.rules.scored(fit)
        return self.rules.step(fit, rng, greedy=True, offered=known)[0]

    def complete(self, base_model: Program, parent: Fit | None) -> Fit:
        """A node of the search, continued from the node that it was expanded from."""
        start = parent.start if parent else None
        # A network trains first without rules, which would have taken what it can explain.
        if parent and all(
            site.node in parent.program.nodes for site in base_model.sites if site.prior.jitter
        ):
            base_model, start = with_rules(parent, rule_weights(parent), base_model=base_model)
        return self.charged(self.train(base_model, start, WARM_STEPS if parent else STEPS))

    def refocus(self, base_model: Program, first: Fit) -> Fit:
        """Let a smooth effect try to take over from the first fit's effect rules.

        It starts without them, or it would find nothing left to explain.
        """
        weights, rng = rule_weights(first), self.rng(base_model)
        baseline = {rule: weight for rule, weight in weights.items() if not is_effect(rule)}
        program, start = with_rules(first, baseline, base_model=base_model)
        alone = fit_program(program, self.rules.likelihood, rng, start, WARM_STEPS)
        restored = dict.fromkeys(weights, 0.0) | rule_weights(alone)
        program, start = with_rules(alone, restored, rule_scales(weights))
        return self.charged(self.train(program, replace(start, noise=first.noise), BRIEF_STEPS))

    def surcharge(self, fit: Fit) -> float:
        """What a fit's cost holds beyond that of its structure."""
        return fit.cost - self.rules.scored(fit).cost

    def effect_cost(self, fit: Fit) -> float:
        """The structural cost of the effect's variation, which another shape might save."""
        effect = fit.program.effect
        cost = sum(node.cost for node in effect.nodes) + cost_of(
            effect.rules, self.rules.screen.knots
        )
        return self.rules.cost_scale * cost

    def with_more_rules(self, fit: Fit, round_: int) -> Fit:
        rng = np.random.default_rng([draw_seed(self.rng(fit.program.base_model)), round_])
        grown = self.rules.step(fit, rng, greedy=True)[0]
        return replace(grown, cost=grown.cost + self.surcharge(fit))

    def charged(self, fit: Fit) -> Fit:
        if self.reference is None:
            return fit
        luck = gain_from_outliers(fit, self.reference, self.rules.likelihood)
        return replace(fit, cost=fit.cost + luck)

    def bound(self, program: Program, fit: Fit) -> float:
        """The score with the next hole's network free of charge, since a filling may not pay it.

        Were every hole free, opening more of them would always look like a gain.
        """
        hole = Program(Add(program.holes[0]))
        inside = {site.name for site in program.sites if site.node in hole.nodes}
        free = torch.zeros(fit.program.size, dtype=torch.bool)
        for site, own in zip(program.sites, fit.program.sites, strict=False):
            free[own.span] = site.name in inside
        precision = fit.precision[free]
        spread = torch.logdet(fit.covariance[free][:, free]) + precision.log().sum()
        occam = float(precision @ fit.mean[free] ** 2 - spread) / 2 + sparsity_cost(hole, precision)
        return fit.score - occam - self.rules.cost_scale * sum(node.cost for node in hole.nodes)


def shape_of(program: Program) -> tuple:
    """What two programs have in common when they differ only in the identity of their nodes."""
    place = {node: position for position, node in enumerate(program.nodes)}
    return tuple(
        (
            node.key,
            node.settings["name"] if isinstance(node, Levels) else repr(node.settings),
            tuple(place[operand] for operand in node.operands),
        )
        for node in program.nodes
    )
