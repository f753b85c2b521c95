"""The grammar rule that adds terms: propose a pool, sweep it, move thresholds, retrain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.features import TREATED
from causal_ppl.inference import derivatives
from causal_ppl.inference.screening import Screen
from causal_ppl.inference.sweep import Sweep, marginalise
from causal_ppl.inference.term_prior import TermPrior, cost_of
from causal_ppl.inference.training import Fit, Start, fit_program
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.program import Program
from causal_ppl.models.terms import (
    ABOVE,
    IF_TREATED,
    LINE,
    MIRROR,
    RISE,
    Factor,
    Term,
    Terms,
    is_effect,
    make_term,
)

PARENTS = 80
EXTENSIONS = 60
VARIATIONS = 80
SWEEPS = 3
# Nats charged for each unit by which a term's own rows are noisier than the model assumes.
NOISE_SURCHARGE = 10.0


def term_weights(fit: Fit) -> dict[Term, float]:
    values = fit.program.unpack(fit.mean)
    return {
        term: weight
        for node in fit.program.addends
        if isinstance(node, Terms)
        for term, weight in zip(node.terms, values[node]["weight"].tolist(), strict=True)
    }


def term_scales(weights: Mapping[Term, float]) -> tuple[float, float]:
    """The prior scales of baseline and of effect terms, from the weights found so far."""
    baseline, effect = ([w for t, w in weights.items() if is_effect(t) == side] for side in (0, 1))
    shared = (0.5 + sum(w * w for w in baseline)) / (2 + len(baseline))
    return shared**0.5, ((shared + sum(w * w for w in effect)) / (2 + len(effect))) ** 0.5


def with_terms(
    fit: Fit,
    weights: Mapping[Term, float],
    scales: tuple[float, float] | None = None,
    skeleton: Program | None = None,
) -> tuple[Program, Start]:
    """The fit's skeleton plus these terms, baseline terms first, and where to start it."""
    start, nodes = fit.start, {}
    for side, scale in enumerate(scales or term_scales(weights)):
        if terms := [term for term in weights if is_effect(term) == side]:
            values = torch.tensor([weights[term] for term in terms], dtype=torch.float64)
            nodes[Terms(terms=terms, scale=scale)] = {"weight": values}
    return (skeleton or fit.program.skeleton).plus(*nodes), replace(
        start, mean={**start.mean, **nodes}
    )


@dataclass
class TermSearch:
    """Searches the terms of any skeleton on one likelihood."""

    likelihood: Likelihood
    screen: Screen
    gates: tuple[Term, ...]
    max_depth: int
    cost_scale: float

    def priced(self, fit: Fit) -> Fit:
        """The fit with its structural cost."""
        cost = sum(node.cost for node in fit.program.nodes) + cost_of(
            fit.program.terms, self.screen.knots
        )
        return replace(fit, cost=self.cost_scale * cost)

    def step(
        self, fit: Fit, rng: np.random.Generator, greedy: bool, offered: Sequence[Term] = ()
    ) -> tuple[Fit, list[tuple[Term, ...]]]:
        """One round. Returns the new fit, and the set of terms after each sweep."""
        likelihood = self.likelihood
        value = derivatives.values(fit.program, fit.mean, likelihood)
        score, information = likelihood.score(value, fit.noise)
        weights = term_weights(fit)
        proposed = offered or self._proposals(list(weights), score, information, rng)
        pool = {**dict.fromkeys(proposed, 0.0), **weights}
        if not pool:
            return self.priced(fit), [()]
        program, start = with_terms(fit, pool, term_scales(weights))
        flat, precision = (vector.to(value) for vector in start.vectors(program, rng))
        terms, kept = program.terms, program.size - len(pool)

        moments = value.new_zeros(5, len(terms))

        def blocks():  # type: ignore[no-untyped-def]
            for rows, inputs in likelihood.batches(program.size):
                block = derivatives.jacobian(program, flat, inputs)
                moments.add_(_noise_moments(block[kept:], score[rows], information[rows]))
                yield rows, block

        slope, curvature = derivatives.normal_equations(blocks(), likelihood, value, fit.noise)
        *reduced, base, response = marginalise(
            curvature + precision.diag(), slope + curvature @ flat, kept
        )
        prior = TermPrior(terms, self.screen.knots)
        own = precision[kept:].cpu().numpy()
        sweep = Sweep(*reduced, own, prior, _surcharge(moments), self.cost_scale)
        for position, term in enumerate(terms):
            if term in weights:
                sweep.toggle(position)
        sets = []
        for _ in range(SWEEPS):
            sweep.run(rng, greedy)
            sets.append(tuple(terms[position] for position in sweep.members))

        if not weights and not sets[-1]:
            return self.priced(fit), sets
        chosen = dict(zip(sets[-1], sweep.vector[sweep.members].tolist(), strict=True))
        solution = torch.from_numpy(sweep.vector * sweep.active).to(flat)
        if likelihood.family.name == "normal" and fit.program.is_linear:
            # The expansion is exact here, so its solution is the place to go on from.
            fit = replace(
                fit,
                program=program.skeleton,
                mean=base - response @ solution,
                precision=precision[:kept],
            )
            chosen = self._moved(fit, chosen, rng)
            steps = 1
        else:
            chosen = {term: weights.get(term, 0.0) for term in chosen}
            steps = 2
        program, start = with_terms(fit, chosen)
        fit = fit_program(program, likelihood, rng, start, steps)
        if (
            steps > 1
            and (moved := self._moved(fit, term_weights(fit), rng)).keys() != chosen.keys()
        ):
            program, start = with_terms(fit, moved)
            fit = fit_program(program, likelihood, rng, start, 1)
        return self.priced(fit), [*sets[:-1], fit.program.terms]

    def _moved(
        self, fit: Fit, weights: dict[Term, float], rng: np.random.Generator
    ) -> dict[Term, float]:
        if not any(
            f.is_test and len(self.screen.knots.get(f.column, ())) > 1 for t in weights for f in t
        ):
            return weights
        program, start = with_terms(fit, weights)
        flat = start.vectors(program, rng)[0].to(fit.mean)
        value = derivatives.values(program, flat, self.likelihood)
        return self.screen.move_thresholds(weights, *self.likelihood.score(value, fit.noise), rng)

    def _proposals(
        self, active: list[Term], score: Tensor, information: Tensor, rng: np.random.Generator
    ) -> list[Term]:
        if not self.screen.knots:
            return []
        parents = self._parents(active, rng)
        known = {*active, *self.gates}
        in_model = [parent in known for parent in parents]
        found = self.screen.extensions(parents, in_model, score, information, EXTENSIONS, rng)
        in_use = list(dict.fromkeys(factor for term in active for factor in term))
        proposals = []
        for parent, factor in found:
            factor = self._reused(factor, in_use)
            proposals += [(*parent, factor), (*parent, _mirrored(factor))]
        variations = list(dict.fromkeys(v for term in active for v in self._variations(term, rng)))
        proposals += _some(variations, VARIATIONS, rng)
        return [term for term in map(self._valid, proposals) if term]

    def _parents(self, active: list[Term], rng: np.random.Generator) -> list[Term]:
        """The gates, terms in use, those terms less a factor or regated, and some single columns."""
        bodies = [_body(term) for term in active]
        shorter = [(*term[:i], *term[i + 1 :]) for term in active for i in range(len(term))]
        regated = [make_term((*gate, *body)) for body in bodies for gate in self.gates]
        singles = [
            make_term(
                (
                    *gate,
                    Factor(c, ABOVE, float(cuts[0])) if len(cuts) == 1 else Factor(c, LINE, 0.0),
                )
            )
            for c, cuts in self.screen.knots.items()
            for gate in self.gates
        ]
        related = [
            t for t in dict.fromkeys(active + shorter + regated) if _depth(t) <= self.max_depth
        ]
        parents = [*self.gates, *_some(related, PARENTS - 16, rng)]
        if self.max_depth > 1:
            parents += _some(singles, min(PARENTS - len(parents), 32), rng)
        return list(dict.fromkeys(parents))

    def _reused(self, factor: Factor, in_use: list[Factor]) -> Factor:
        """A screened knot is coarse: prefer one in use that lies in the same gap."""
        if factor.kind == LINE:
            return factor
        cuts = self.screen.knots[factor.column]
        place = int(np.searchsorted(cuts, factor.knot))
        low = cuts[place - 1] if place else -np.inf
        high = cuts[place + 1] if place + 1 < len(cuts) else np.inf
        near = [
            f.knot
            for f in in_use
            if f.column == factor.column and f.kind != LINE and f.is_test == factor.is_test
        ]
        near = [knot for knot in near if low < knot < high]
        return (
            factor._replace(knot=min(near, key=lambda k: abs(k - factor.knot))) if near else factor
        )

    def _variations(self, term: Term, rng: np.random.Generator) -> list[Term]:
        body = _body(term)
        found = [make_term((*gate, *body)) for gate in self.gates]
        for position, factor in enumerate(term):
            if factor.column == TREATED:
                continue
            rest, cuts = (*term[:position], *term[position + 1 :]), self.screen.knots[factor.column]
            changed = [_mirrored(factor)]
            if len(cuts) > 1:
                place = np.searchsorted(cuts, factor.knot) + rng.integers(-2, 2)
                knot = float(
                    rng.choice(cuts) if factor.kind == LINE else cuts[place.clip(0, len(cuts) - 1)]
                )
                changed += [
                    Factor(factor.column, LINE, 0.0),
                    Factor(factor.column, RISE + int(rng.integers(2)), knot),
                ]
            found += [rest, *(make_term((*rest, new)) for new in changed)]
        return [variation for variation in found if variation != term]

    def _valid(self, factors: Sequence[Factor]) -> Term | None:
        body = _body(make_term(factors))
        if not body or _depth(body) > self.max_depth or len(body) > self.max_depth + 3:
            return None
        if is_effect(body) and len(self.gates) > 1:
            return make_term((IF_TREATED, *body))
        return make_term(factors)


def _body(term: Term) -> Term:
    return tuple(factor for factor in term if factor.column != TREATED)


def _depth(term: Term) -> int:
    """How many of a term's factors are on covariates."""
    return sum(factor.column >= 0 for factor in term)


def _mirrored(factor: Factor) -> Factor:
    return factor._replace(kind=MIRROR[factor.kind])


def _some(terms: list[Term], count: int, rng: np.random.Generator) -> list[Term]:
    return [terms[position] for position in rng.permutation(len(terms))[:count]]


def _noise_moments(features: Tensor, score: Tensor, information: Tensor) -> Tensor:
    score, information, squares = score.to(features), information.to(features), features**2
    sums = [features @ score, squares @ information, squares @ score**2]
    sums.append((squares * features) @ (score * information))
    return torch.stack([*sums, squares.square_() @ information**2])


def _surcharge(moments: Tensor) -> np.ndarray:
    """Extra cost for terms on unusually noisy rows, so that outliers cannot buy a term.

    It compares the sandwich variance of each term's weight, after that term's own fit, with the
    variance that the model assumes.
    """
    pull, mass, noise, cross, fourth = moments.cpu().numpy()
    mass = mass + 1e-12
    weight, leverage = pull / mass, np.minimum(fourth / mass**2, 0.9)
    dispersion = (noise - 2 * weight * cross + weight**2 * fourth) / (mass * (1 - leverage) ** 2)
    usable = (leverage < 0.5) & (mass > 1e-9)
    return np.where(usable, NOISE_SURCHARGE * np.maximum(dispersion - 1, 0), 1e6)
