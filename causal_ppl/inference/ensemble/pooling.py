"""Averaging programs that differ only in their terms into one Gaussian fit, on all rows."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import Fit, fit_program, sparsity_cost
from causal_ppl.inference.search.rule_prior import cost_of
from causal_ppl.inference.search.rule_sampler import marginalise
from causal_ppl.inference.search.rule_search import (
    TermSearch,
    term_scales,
    term_weights,
    with_terms,
)
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Add
from causal_ppl.models.program import Program
from causal_ppl.models.rules import Term

STRAY, STRAY_PER_TERM = 20.0, 3.0  # nats behind the best set


@dataclass(frozen=True)
class Member:
    """One of the averaged programs: which of a pooled fit's terms it has, and its weights."""

    fit: int
    terms: tuple[int, ...]
    mean: Tensor  # the skeleton's parameters, then those terms' weights
    loss: float
    cost: float
    weight: float

    @property
    def score(self) -> float:
        return self.loss + self.cost


def pool(
    anchor: Fit, sets: Sequence[tuple[Term, ...]], likelihood: Likelihood, search: TermSearch
) -> tuple[Fit, list[Member]]:
    """The mean and covariance of the sampled programs' posteriors, over the union of their terms.

    All are solved from one quadratic expansion, so the rows are read once, not once a program.
    """
    rng = np.random.default_rng(0)
    weights, skeleton = term_weights(anchor), anchor.program.skeleton
    union = {**dict.fromkeys((term for terms in sets for term in terms), 0.0), **weights}
    program, start = with_terms(anchor, union, term_scales(weights))
    flat, precision = (vector.to(anchor.mean) for vector in start.vectors(program, rng))
    kept, place = skeleton.size, {term: i for i, term in enumerate(program.terms)}
    counts = Counter(tuple(sorted(place[term] for term in terms)) for terms in sets)

    value = jacobians.values(program, flat, likelihood)
    slope, curvature = jacobians.expansion(program, flat, likelihood, value, anchor.noise)
    whole = jacobians.factorised(curvature, precision)
    target, factor = slope + curvature @ flat, whole[:kept, :kept]
    matrix, vector, base, response = marginalise(whole, target, kept)
    training_loss = -float(likelihood.log_prob(value, anchor.noise))
    bare = (
        training_loss
        + sparsity_cost(program, precision)
        + float(
            (slope + curvature @ flat / 2) @ flat
            - (base @ target[:kept] + precision[:kept].log().sum()) / 2
            + factor.diagonal().log().sum()
        )
    )

    def solved(terms: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """Where these terms are, their curvature's factor, and their weights."""
        index = torch.tensor(terms, dtype=torch.long, device=flat.device)
        root = torch.linalg.cholesky(matrix[index[:, None], index])
        return index, root, torch.cholesky_solve(vector[index, None], root)[:, 0]

    members = []
    for terms, count in counts.items():
        index, root, own = solved(terms)
        gain = (own @ vector[index] + precision[kept + index].log().sum()) / 2
        loss = bare - float(gain - root.diagonal().log().sum())
        cost = sum(node.cost for node in skeleton.nodes)
        cost += cost_of([program.terms[i] for i in terms], search.screen.knots)
        own = torch.cat([base - response[:, index] @ own, own])
        members.append(Member(0, terms, own, loss, search.cost_scale * cost, count))

    members = _without_strays(members)
    mean, second = torch.zeros_like(vector), torch.zeros_like(matrix)
    for member in members:
        index, root, own = solved(member.terms)
        mean[index] += member.weight * own
        spread = torch.cholesky_inverse(root) + own.outer(own)
        second[index[:, None], index] += member.weight * spread

    lift = torch.cat([-response, torch.eye(len(mean)).to(mean)])
    covariance = lift @ (second - mean.outer(mean)) @ lift.T
    covariance[:kept, :kept] += torch.cholesky_inverse(factor)
    pooled = torch.cat([base - response @ mean, mean])
    loss, cost = (sum(m.weight * getattr(m, part) for m in members) for part in ("loss", "cost"))
    fit = Fit(program, pooled, covariance, precision, anchor.noise, loss, training_loss, cost)
    if program.is_linear and likelihood.family.name == "normal":
        return fit, members
    fit = replace(_settled(fit, anchor, likelihood, rng), anchor=flat)
    shift = fit.mean[:kept] - pooled[:kept]
    return fit, [
        replace(m, mean=torch.cat([m.mean[:kept] + shift, m.mean[kept:]])) for m in members
    ]


def _without_strays(members: list[Member]) -> list[Member]:
    """A restarted chain passes through sets that the rows rule out. The rest share the weight."""
    best = min(members, key=lambda member: member.score)
    limit = best.score + STRAY + STRAY_PER_TERM * len(best.terms)
    kept = [member for member in members if member.score <= limit]
    whole = sum(member.weight for member in kept)
    return [replace(member, weight=member.weight / whole) for member in kept]


def _settled(fit: Fit, anchor: Fit, likelihood: Likelihood, rng: np.random.Generator) -> Fit:
    """The expansion was only approximate: retrain the skeleton under the averaged terms."""
    skeleton = anchor.program.skeleton
    terms = Program(Add(*fit.program.addends[len(skeleton.addends) :]))
    offset = jacobians.values(terms, fit.mean[skeleton.size :], likelihood)
    rest = replace(likelihood, offset=offset)
    settled = fit_program(skeleton, rest, rng, anchor.start, steps=3, tune=False)
    return replace(fit, mean=torch.cat([settled.mean, fit.mean[skeleton.size :]]))


def member_program(fit: Fit, member: Member) -> tuple[Program, Tensor]:
    """A member as a program of its own, with its parameters."""
    kept, terms = len(member.mean) - len(member.terms), fit.program.terms
    weights = dict(zip((terms[i] for i in member.terms), member.mean[kept:].tolist(), strict=True))
    return with_terms(fit, weights)[0], member.mean
