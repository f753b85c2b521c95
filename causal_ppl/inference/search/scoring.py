"""Training and scoring the nodes that A* visits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from tqdm.auto import tqdm

from causal_ppl.inference.fitting.gauss_newton import STEPS, Fit, Start, fit_program, sparsity_cost
from causal_ppl.inference.search.astar import Priced
from causal_ppl.inference.search.outliers import windfall
from causal_ppl.inference.search.rule_search import (
    TermSearch,
    term_scales,
    term_weights,
    with_terms,
)
from causal_ppl.models.grammar import Grammar, Setting
from causal_ppl.models.operators import Add
from causal_ppl.models.program import Program
from causal_ppl.models.rules import Term, is_effect

MANY_TERMS = 14
FOCUS_ROUNDS, BRIEF_STEPS = 4, 4
MARGIN = 5.0  # nats behind the best within which a program may still earn a weight
HOPELESS = 0.015  # nats a row behind the best

# A program, perhaps with holes, and the fit of it with networks in those holes.
Node = tuple[Program, Fit]


@dataclass
class Pricer:
    """Prices programs, offering each the terms that earlier ones found."""

    terms: TermSearch
    grammar: Grammar
    setting: Setting
    rng: np.random.Generator
    bar: tqdm | None = None
    found: dict[Term, None] = field(default_factory=dict)
    fits: dict[tuple, Fit] = field(default_factory=dict)

    def train(
        self, program: Program, start: Start | None = None, rounds: int = 0, steps: int = STEPS
    ) -> Fit:
        """Fit a program, choose among the terms found so far, then screen for up to `rounds`."""
        likelihood = self.terms.likelihood
        costly = steps > BRIEF_STEPS and not program.is_linear
        if costly and self.fits and len(self.found) >= MANY_TERMS:
            # Where terms explain much, look early at whether the rest of the training can pay.
            early = fit_program(program, likelihood, self.rng, start, steps // 3)
            fit, best = self._with_found(early), min(fit.score for fit in self.fits.values())
            if fit.score > best + HOPELESS * len(likelihood) + 20:
                return fit
            start, steps = early.start, steps - steps // 3
        fit = self._with_found(fit_program(program, likelihood, self.rng, start, steps))
        if not self.grammar.has("terms"):
            return fit
        for _ in range(rounds):
            before, fit = fit, self.terms.step(fit, self.rng, greedy=True)[0]
            if fit.score > before.score - 1:
                break
        self.found.update(dict.fromkeys(fit.program.terms))
        return fit

    def _with_found(self, fit: Fit) -> Fit:
        if not self.found or not self.grammar.has("terms"):
            return self.terms.priced(fit)
        return self.terms.step(fit, self.rng, greedy=True, offered=list(self.found))[0]

    def price(self, program: Program, parent: Fit | None) -> Iterator[Priced[Node]]:
        """The node itself and, for a partial one, the complete program that relaxes it."""
        skeleton = program.skeleton
        key = shape_of(skeleton)
        if key not in self.fits:
            start = parent.start if parent else None
            # A network trains first without terms, which would have taken what it can explain.
            if parent and all(
                s.node in parent.program.nodes for s in skeleton.sites if s.prior.jitter
            ):
                skeleton, start = with_terms(parent, term_weights(parent), skeleton=skeleton)
            fit = self.fits[key] = self.judged(
                self.train(skeleton, start, steps=20 if parent else STEPS)
            )
            yield Priced((skeleton, fit), fit.score, complete=True)
            if self.bar is not None:
                self.bar.update()
        fit = self.fits[key]
        if program.holes:
            yield Priced((program, fit), self.bound(program, fit), complete=False)

    def refocus(self, skeleton: Program, first: Fit) -> Fit:
        """Let a smooth effect try to take over from the first fit's effect terms.

        It starts without them, or it would find nothing left to explain.
        """
        likelihood, weights = self.terms.likelihood, term_weights(first)
        baseline = {term: weight for term, weight in weights.items() if not is_effect(term)}
        program, start = with_terms(first, baseline, skeleton=skeleton)
        alone = fit_program(program, likelihood, self.rng, start, steps=14)
        restored = dict.fromkeys(weights, 0.0) | term_weights(alone)
        program, start = with_terms(alone, restored, term_scales(weights))
        fit = self.train(program, replace(start, noise=first.noise), steps=BRIEF_STEPS)
        # More rounds of terms would help any skeleton, so only one that already leads gets them.
        leads = fit.score < min(other.score for other in self.fits.values())
        for _ in range(FOCUS_ROUNDS * leads):
            before, fit = fit, self.terms.step(fit, self.rng, greedy=True)[0]
            if fit.score > before.score - MARGIN:
                break
        self.found.update(dict.fromkeys(fit.program.terms))
        return self.judged(fit)

    def judged(self, fit: Fit) -> Fit:
        """Remember a fit, charged for what it gains over the first one by luck."""
        if self.fits:
            luck = windfall(fit, next(iter(self.fits.values())), self.terms.likelihood)
            fit = replace(fit, cost=fit.cost + luck)
        self.fits[shape_of(fit.program.skeleton)] = fit
        return fit

    def expand(self, node: Node) -> Iterator[Priced[Node]]:
        for child in self.grammar.children(node[0], self.setting):
            yield from self.price(child, node[1])

    def bound(self, program: Program, fit: Fit) -> float:
        """The score with the holes' networks free of charge, since a completion may not pay it."""
        holes = Program(Add(*program.holes))
        inside = {site.name for site in program.sites if site.node in holes.nodes}
        free = torch.zeros(fit.program.size, dtype=torch.bool)
        for site, own in zip(program.sites, fit.program.sites, strict=False):
            free[own.span] = site.name in inside
        precision = fit.precision[free]
        spread = torch.logdet(fit.covariance[free][:, free]) + precision.log().sum()
        occam = float(precision @ fit.mean[free] ** 2 - spread) / 2 + sparsity_cost(
            holes, precision
        )
        return fit.score - occam - self.terms.cost_scale * sum(node.cost for node in holes.nodes)


def shape_of(program: Program) -> tuple:
    """What two programs have in common when they differ only in the identity of their nodes."""
    place = {node: position for position, node in enumerate(program.nodes)}
    return tuple(
        (node.key, repr(node.settings), tuple(place[operand] for operand in node.operands))
        for node in program.nodes
    )
