"""Training and scoring the nodes that A* visits."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from tqdm.auto import tqdm

from causal_ppl.inference import derivatives
from causal_ppl.inference.search import Priced
from causal_ppl.inference.term_search import TermSearch, term_weights, with_terms
from causal_ppl.inference.training import STEPS, Fit, Start, fit_program, sparsity_cost
from causal_ppl.models.grammar import Grammar, Setting
from causal_ppl.models.operators import Add, IfThenElse, Multiply
from causal_ppl.models.primitive import Primitive
from causal_ppl.models.program import Program
from causal_ppl.models.readable import Treated
from causal_ppl.models.terms import Term

ROW_GAIN = 4.0  # nats
MANY_TERMS = 14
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
        if self.fits and len(self.found) >= MANY_TERMS and not program.is_linear:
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

    def judged(self, fit: Fit) -> Fit:
        """Remember a fit, charged for what it gains over the first one by luck."""
        if self.fits:
            fit = replace(fit, cost=fit.cost + self.windfall(fit, next(iter(self.fits.values()))))
        self.fits[shape_of(fit.program.skeleton)] = fit
        return fit

    def windfall(self, richer: Fit, simpler: Fit) -> float:
        """How much of a gain in likelihood is owed to outliers, or to unusually noisy rows."""
        likelihood = self.terms.likelihood
        new, old = (derivatives.values(f.program, f.mean, likelihood) for f in (richer, simpler))
        gains = likelihood.rows(new, richer.noise) - likelihood.rows(old, simpler.noise)
        single = float(gains.sign() @ (gains.abs() - ROW_GAIN).clamp(min=0))
        score, information = likelihood.score(new, richer.noise)
        change = (new - old) ** 2
        dispersion = float(change @ score**2 / (change @ information + 1e-12))
        return max(0.0, single, float(gains.sum()) * (1 - 1 / max(dispersion, 1.0)))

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

    def pruned(self, fit: Fit) -> Fit:
        """Drop each part of the effect that does not pay, so that "no effect" can win."""
        # Parts that mix baseline and effect go first, since they can hide behind a constant.
        for node in reversed(fit.program.skeleton.addends):
            rest = [other for other in fit.program.skeleton.addends if other is not node]
            if not node.reads_action or not rest:
                continue
            untreated = Program(node).rewritten(_as_if_untreated)
            keeps_baseline = untreated.size and not untreated.root.reads_action
            skeleton = Program(Add(*rest, untreated.root) if keeps_baseline else Add(*rest))
            program, start = with_terms(fit, term_weights(fit), skeleton=skeleton)
            steps = 15 if keeps_baseline else 4
            trial = self.terms.priced(
                fit_program(program, self.terms.likelihood, self.rng, start, steps)
            )
            if trial.score < fit.score + self.windfall(fit, trial):
                fit = trial
        return fit


def _as_if_untreated(node: Primitive) -> Primitive:
    if isinstance(node, Multiply | IfThenElse) and isinstance(node.operands[0], Treated):
        return Add(*node.operands[2:])
    return node


def shape_of(program: Program) -> tuple:
    """What two programs have in common when they differ only in the identity of their nodes."""
    place = {node: position for position, node in enumerate(program.nodes)}
    return tuple(
        (node.key, repr(node.settings), tuple(place[operand] for operand in node.operands))
        for node in program.nodes
    )
