"""Averaging programs that differ only in their rules into one Gaussian fit, on all rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from causal_ppl.inference.fitting import jacobians
from causal_ppl.inference.fitting.gauss_newton import BRIEF_STEPS, Fit, fit_program, sparsity_cost
from causal_ppl.inference.search.astar import MARGIN
from causal_ppl.inference.search.rule_prior import cost_of
from causal_ppl.inference.search.rule_sampler import marginalise
from causal_ppl.inference.search.rule_search import (
    RuleSearch,
    rule_scales,
    rule_weights,
    with_rules,
)
from causal_ppl.models.factors import Rule
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.operators import Add
from causal_ppl.models.program import Program


@dataclass(frozen=True)
class Member:
    """One of the averaged programs: which of a pooled fit's rules it has, and its weights."""

    fit: int
    rules: tuple[int, ...]
    mean: Tensor  # the base model's parameters, then those rules' weights
    loss: float
    cost: float
    weight: float

    @property
    def score(self) -> float:
        return self.loss + self.cost


def pool(
    anchor: Fit, sets: Sequence[tuple[Rule, ...]], likelihood: Likelihood, search: RuleSearch
) -> tuple[Fit, list[Member]]:
    """The mean and covariance of the sampled programs' posteriors, over the union of their rules.

    All are solved from one quadratic expansion, so the rows are read once, not once a program.
    """
    rng = np.random.default_rng(0)
    weights, base_model = rule_weights(anchor), anchor.program.base_model
    union = {**dict.fromkeys((rule for rules in sets for rule in rules), 0.0), **weights}
    program, start = with_rules(anchor, union, rule_scales(weights))
    flat, precision = (vector.to(anchor.mean) for vector in start.vectors(program, rng))
    kept, place = base_model.size, {rule: i for i, rule in enumerate(program.rules)}
    distinct = dict.fromkeys(tuple(sorted(place[rule] for rule in rules)) for rules in sets)

    value = jacobians.values(program, flat, likelihood)
    gradient, curvature = jacobians.expansion(program, flat, likelihood, value, anchor.noise)
    whole = jacobians.factorised(curvature, precision)
    target, factor = gradient + curvature @ flat, whole[:kept, :kept]
    matrix, vector, base, response = marginalise(whole, target, kept)
    training_loss = -float(likelihood.log_prob(value, anchor.noise))
    bare = (
        training_loss
        + sparsity_cost(program, precision)
        + float(
            (gradient + curvature @ flat / 2) @ flat
            - (base @ target[:kept] + precision[:kept].log().sum()) / 2
            + factor.diagonal().log().sum()
        )
    )

    def solved(rules: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
        """Where these rules are, their curvature's factor, and their weights."""
        index = torch.tensor(rules, dtype=torch.long, device=flat.device)
        root = torch.linalg.cholesky(matrix[index[:, None], index])
        return index, root, torch.cholesky_solve(vector[index, None], root)[:, 0]

    members = []
    for rules in distinct:
        index, root, own = solved(rules)
        gain = (own @ vector[index] + precision[kept + index].log().sum()) / 2
        loss = bare - float(gain - root.diagonal().log().sum())
        cost = sum(node.cost for node in base_model.nodes)
        cost += cost_of([program.rules[i] for i in rules], search.screen.knots)
        own = torch.cat([base - response[:, index] @ own, own])
        members.append(Member(0, rules, own, loss, search.cost_scale * cost, 0.0))

    members = weighted(members)
    mean, second = torch.zeros_like(vector), torch.zeros_like(matrix)
    for member in members:
        index, root, own = solved(member.rules)
        mean[index] += member.weight * own
        spread = torch.cholesky_inverse(root) + own.outer(own)
        second[index[:, None], index] += member.weight * spread

    lift = torch.cat([-response, torch.eye(len(mean)).to(mean)])
    covariance = lift @ (second - mean.outer(mean)) @ lift.T
    covariance[:kept, :kept] += torch.cholesky_inverse(factor)
    pooled = torch.cat([base - response @ mean, mean])
    loss, cost = (sum(m.weight * getattr(m, part) for m in members) for part in ("loss", "cost"))
    fit = Fit(program, pooled, covariance, precision, anchor.noise, loss, training_loss, cost)
    if program.is_linear and likelihood.family.is_quadratic:
        return fit, members
    fit = replace(_settled(fit, anchor, likelihood, rng), anchor=flat)
    shift = fit.mean[:kept] - pooled[:kept]
    return fit, [
        replace(m, mean=torch.cat([m.mean[:kept] + shift, m.mean[kept:]])) for m in members
    ]


def weighted(members: list[Member], least: int = 1) -> list[Member]:
    """Programs in order of score, each with its posterior probability among them."""
    members = sorted(members, key=lambda member: member.score)
    gaps = np.array([member.score - members[0].score for member in members])
    odds = np.exp(-gaps[: max(least, int((gaps <= 2 * MARGIN).sum()))])
    return [replace(m, weight=float(w)) for m, w in zip(members, odds / odds.sum(), strict=False)]


def _settled(fit: Fit, anchor: Fit, likelihood: Likelihood, rng: np.random.Generator) -> Fit:
    """The expansion was only approximate: retrain the base model under the averaged rules."""
    base_model = anchor.program.base_model
    rules = Program(Add(*fit.program.addends[len(base_model.addends) :]))
    offset = jacobians.values(rules, fit.mean[base_model.size :], likelihood)
    rest = replace(likelihood, offset=offset)
    settled = fit_program(base_model, rest, rng, anchor.start, BRIEF_STEPS, tune=False)
    return replace(fit, mean=torch.cat([settled.mean, fit.mean[base_model.size :]]))


def member_program(fit: Fit, member: Member) -> tuple[Program, Tensor]:
    """A member as a program of its own, with its parameters."""
    kept, rules = len(member.mean) - len(member.rules), fit.program.rules
    weights = dict(zip((rules[i] for i in member.rules), member.mean[kept:].tolist(), strict=True))
    return with_rules(fit, weights)[0], member.mean
