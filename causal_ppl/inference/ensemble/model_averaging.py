"""One search's posterior: sample the rules of each likely base model, and pool the samples."""

from dataclasses import replace

import numpy as np

from causal_ppl.inference.ensemble.mixture import Mixture
from causal_ppl.inference.ensemble.pooling import Member, member_program, pool, weighted
from causal_ppl.inference.fitting.gauss_newton import LAST_STEPS, Fit, Start, fit_program
from causal_ppl.inference.search.astar import MARGIN
from causal_ppl.inference.search.scoring import Scorer
from causal_ppl.models.families import Family
from causal_ppl.models.likelihood import Likelihood

MOST_BASE_MODELS, ROUNDS = 3, 2  # that are averaged, and of sampling each one's rules


def single(fit: Fit, family: Family) -> Mixture:
    member = Member(0, tuple(range(len(fit.program.rules))), fit.mean, fit.loss, fit.cost, 1.0)
    return Mixture(family, (fit,), (1.0,), (member,), fit)


def average(
    found: list[Fit], scorer: Scorer, everything: Likelihood, rng: np.random.Generator, least: int
) -> Mixture:
    """The mixture of the programs that the search found, best first, fitted on `everything`.

    The `least` best stay however little they weigh, for a reader to compare.
    """
    search, fits, members = scorer.rules, list[Fit](), []
    likely = sum(fit.score < found[0].score + MARGIN for fit in found[:MOST_BASE_MODELS])
    for fit in found[: max(likely, least)]:
        anchor, sets = fit, [fit.program.rules]
        # With very many rows one set of rules has all the weight, and refits show the others.
        for _ in range(ROUNDS * (scorer.grammar.has("terms") and search.likelihood.is_cached)):
            anchor, sampled = search.step(anchor, rng, greedy=False)
            sets += sampled
        if everything is not search.likelihood:  # that one is winsorised
            anchor = fit_program(anchor.program, everything, rng, anchor.start, LAST_STEPS)
        pooled, own = pool(anchor, sets, everything, search)
        extra = scorer.surcharge(fit)
        members += [replace(member, fit=len(fits), cost=member.cost + extra) for member in own]
        fits.append(pooled)
    members = weighted(members, least)
    shares = np.bincount([m.fit for m in members], [m.weight for m in members], len(fits))
    kept = sorted({member.fit for member in members})
    return Mixture(
        everything.family,
        tuple(fits[place] for place in kept),
        tuple(shares[kept].tolist()),
        tuple(replace(member, fit=kept.index(member.fit)) for member in members),
        found[0],
    )


def member_fit(mixture: Mixture, place: int, likelihood: Likelihood) -> Fit:
    """One of the averaged programs, with a Laplace posterior of its own."""
    member = mixture.members[place]
    pooled = mixture.fits[member.fit]
    program, mean = member_program(pooled, member)
    kept = len(mean) - len(member.rules)
    precision = pooled.precision[[*range(kept), *(kept + rule for rule in member.rules)]]
    start = Start(program.unpack(mean), program.unpack(precision), pooled.noise)
    return fit_program(program, likelihood, np.random.default_rng(0), start, steps=5, tune=False)
