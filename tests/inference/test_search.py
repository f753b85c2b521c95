"""A* against enumeration, and the rule search against exact marginal likelihood."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.engine import likelihood_of, make_log
from scipy import stats

import causal_ppl as cp
from causal_ppl.inference.ensemble import learning, searches
from causal_ppl.inference.ensemble.searches import Recipe, prepare
from causal_ppl.inference.search import expansion
from causal_ppl.inference.search.astar import Scored, search
from causal_ppl.inference.search.rule_prior import RulePrior, cost_of
from causal_ppl.inference.search.rule_sampler import RuleSampler
from causal_ppl.inference.search.rule_search import rule_weights
from causal_ppl.inference.search.scoring import Scorer
from causal_ppl.models.factors import ABOVE, IF_TREATED, Factor
from causal_ppl.models.families import Family


@pytest.mark.parametrize("seed", range(5))
def test_with_an_admissible_bound_a_star_finds_what_enumeration_finds(seed):
    """Subset selection: leaving the undecided columns in, free of charge, bounds any choice."""
    rng, d = np.random.default_rng(seed), 8
    x = rng.normal(size=(60, d))
    y = x @ (rng.normal(size=d) * (rng.random(d) < 0.4)) + rng.normal(size=60)

    def price(decided):
        used = [i for i in range(d) if i >= len(decided) or decided[i]]
        residual = y - x[:, used] @ np.linalg.lstsq(x[:, used], y)[0] if used else y
        return Scored(decided, residual @ residual / 2 + 2 * sum(decided), len(decided) == d)

    found = search(
        [price(())], lambda node: [price((*node, b)) for b in (0, 1)], max_expansions=999
    )
    best = min((price(bits) for bits in np.ndindex(*[2] * d)), key=lambda scored: scored.value)
    assert found.complete[0].node == best.node
    assert found.scored < 2**d  # of twice as many nodes in the tree
    assert not found.capped


def test_the_search_says_when_its_cap_stopped_it():
    found = search([Scored(0, 0.0, False)], lambda n: [Scored(n + 1, 0.0, False)], max_expansions=3)
    assert found.capped
    assert found.scored == 4


def test_the_sweep_samples_sets_of_rules_in_proportion_to_marginal_likelihood_times_prior():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(30, 4)) + rng.normal(size=(30, 1))
    y = 0.8 * z[:, 0] + 0.5 * z[:, 1] + rng.normal(size=30)
    rules, knots = (
        [(Factor(i, ABOVE, 0.0),) for i in range(4)],
        dict.fromkeys(range(4), np.zeros(1)),
    )
    exact = {}
    for chosen in (c for size in range(5) for c in combinations(range(4), size)):
        marginal_likelihood = stats.multivariate_normal(
            cov=np.eye(30) + z[:, chosen] @ z[:, chosen].T
        ).pdf(y)
        exact[chosen] = marginal_likelihood * np.exp(
            -0.3 * cost_of([rules[i] for i in chosen], knots)
        )
    matrix, vector = torch.tensor(z.T @ z + np.eye(4)), torch.tensor(z.T @ y)
    sweep, seen = RuleSampler(matrix, vector, np.ones(4), RulePrior(rules, knots), 0.3), []
    for _ in range(2000):
        sweep.run(rng, greedy=False)
        seen.append(tuple(sweep.members))
    shares = np.array([seen.count(chosen) for chosen in exact]) / len(seen)
    assert np.abs(shares - np.array([*exact.values()]) / sum(exact.values())).max() < 0.06


def opening(outcome, n=1500):
    likelihood = likelihood_of(make_log(outcome, n=n, d=5))
    root = expansion.opening(prepare(likelihood, Recipe(), (), np.random.default_rng(0)))
    (fit,) = expansion.Tree((), likelihood).best_fits([root])
    return {rule: w * likelihood.family.scale for rule, w in rule_weights(fit).items()}


def test_a_segment_is_found_with_its_thresholds():
    def outcome(x, t, rng):
        return 3 * t * (x[:, 0] > 0.37) * (x[:, 2] <= -0.11) + 0.3 * rng.normal(size=len(t))

    ((rule, weight),) = opening(outcome).items()
    assert rule[0] == IF_TREATED
    assert [factor.column for factor in rule[1:]] == [0, 2]
    assert [factor.knot for factor in rule[1:]] == pytest.approx([0.37, -0.11], abs=0.02)
    assert weight == pytest.approx(3, abs=0.15)


def test_outliers_cannot_buy_rules():
    def outcome(x, t, rng):
        return rng.normal(size=len(t)) + 60 * (np.arange(len(t)) % 300 == 0)

    assert opening(outcome) == {}


def test_rules_on_long_tailed_columns_are_not_taken_for_outliers():
    """Their rows are far from the fit only because the rules are missing."""

    def outcome(x, t, rng):
        x[:, :2] = np.exp(x[:, :2])
        return 3 * x[:, 0] * x[:, 1] + x[:, 0] ** 2 + rng.normal(size=len(t))

    likelihood = likelihood_of(make_log(outcome, n=1_500))
    root = expansion.opening(prepare(likelihood, Recipe(), (), np.random.default_rng(0)))
    (fit,) = expansion.Tree((), likelihood).best_fits([root])
    assert fit.noise.scale.max() * likelihood.family.scale < 1.2


@pytest.mark.parametrize("cached_rows", [200_000, 2_500])
def test_rules_too_faint_for_the_sample_are_found_on_all_rows(monkeypatch, cached_rows):
    monkeypatch.setattr(searches, "SECOND_ROWS", 300)
    monkeypatch.setattr("causal_ppl.models.likelihood.CACHED_ROWS", cached_rows)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(10_000, 3)), columns=[*"abc"])
    table["t"] = rng.integers(2, size=len(table))
    table["y"] = table.a + 0.3 * (table.b.abs() < 0.7) + rng.normal(size=len(table))
    model = cp.NESTER(treatment="t", outcome="y", covariates=[*"abc"], program=cp.models.Affine())
    log = model.fit(table[:50]).encode(table)
    y = log.y[:, 0]
    with torch.no_grad():
        fit = searches.affine_and_rules(log, y, Family.of(y), rng)
    assert {factor.column for rule in fit.program.rules for factor in rule} == {1}


def test_a_program_from_all_rows_is_pruned_on_the_sample_and_keeps_its_effect(monkeypatch):
    monkeypatch.setattr(learning, "SECOND_ROWS", 400)
    log = make_log(
        lambda x, t, rng: x[:, 0] + 2 * t * (x[:, 1] > 0) + rng.normal(size=len(t)), 3_000
    )
    y, rng = log.y[:, 0], np.random.default_rng(0)
    with torch.no_grad():
        mixture = learning.synthesise(log, y, Family.of(y), Recipe(), rng, is_main=True)
    alone = replace(mixture, fits=(mixture.best,), weights=(1.0,))
    effect = alone.predict(log.given(1)) - alone.predict(log.given(0))
    assert (effect - 2 * (log.x[:, 1] > 0)).abs().mean() < 0.15


@pytest.mark.slow
def test_refits_skip_only_the_branches_that_were_hopeless(monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(1_000, 3)), columns=["a", "b", "c"])
    rows["t"] = rng.integers(2, size=len(rows))
    rows["y"] = 4 * (rows.a > 0) * (rows.b > 0) + rows.t * (1 + rows.c) + rng.normal(size=len(rows))
    tried, complete = [], Scorer.complete
    monkeypatch.setattr(
        Scorer, "complete", lambda own, *rest: tried.append(own.branch) or complete(own, *rest)
    )
    model = cp.NESTER(treatment="t", outcome="y", covariates=["a", "b", "c"], propensity=0.5)
    hopeless = model.fit(rows)._fit.fitted.models.main.hopeless
    assert hopeless and set(tried) - hopeless
    assert max(map(tried.count, hopeless)) < min(map(tried.count, set(tried) - hopeless))
    assert (model.effect(rows).estimate - 1 - rows.c).abs().mean() < 0.2
