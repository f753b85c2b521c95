"""The policy's own factors, the two-tower outcome models, and the propensity models."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures import tables
from pyro import poutine
from scipy import integrate, stats

import causal_ppl as cp
from causal_ppl.inference.ensemble.searches import Recipe
from causal_ppl.inference.estimation.learner import Learner
from causal_ppl.inference.fitting import tower_training
from causal_ppl.inference.policy.experience import Recorder
from causal_ppl.models.families import Family
from causal_ppl.models.likelihood import Likelihood
from causal_ppl.models.priors import GroupLaplace


def subjects(rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng, pd.DataFrame(rng.normal(size=(rows, 2)), columns=["a", "b"])


def learn(log, **settings):
    settings = {"maximize": cp.Effect("y"), "restarts": 1, "progress": False} | settings
    return cp.CTPM(covariates=["a", "b"], **settings).fit(log)


def best_offer(x):
    return np.select([x.a > 0.4, x.b > 0], ["red", "green"], "blue")


def offers(rows):
    rng, log = subjects(rows)
    log["offer"] = rng.choice(["red", "green", "blue"], rows)
    return log.assign(y=log.b + 2 * (log.offer == best_offer(log)) + rng.normal(size=rows))


@pytest.fixture
def blind_models(monkeypatch):
    """Outcome models that are wrong: each action has one effect for everyone."""
    default = Learner.default
    constant = Recipe(cp.models.Grammar(), program=cp.models.Affine(columns=range(2)))
    monkeypatch.setattr(
        Learner, "default", lambda *given: replace(default(*given), recipe=constant)
    )


NEW = subjects(1_000, seed=1)[1]


def test_weighting_alone_learns_a_candidate(blind_models):
    policy = learn(offers(2_000), candidate="offer", estimator="ipw")
    plan = policy.recommend(NEW)
    assert policy.model_weight_ == 0
    assert (plan.candidate == best_offer(NEW)).mean() > 0.8
    people, candidates = policy.embed(NEW)
    assert ((people @ candidates.T).idxmax(axis=1) == plan.candidate).mean() > 0.999


@pytest.mark.parametrize("likelihood", ["beta", "sigmoid"])
def test_weighting_alone_learns_a_dose(blind_models, likelihood):
    rng, log = subjects(2_500)
    log["dose"] = rng.random(len(log))
    peak = lambda x: 0.5 + 0.3 * np.tanh(x.a)  # noqa: E731
    log["y"] = 3 * np.exp(-(((log.dose - peak(log)) / 0.2) ** 2)) + rng.normal(size=len(log))
    policy = learn(log, dose="dose", estimator="ipw", dose_likelihood=likelihood)
    assert (policy.recommend(NEW).dose - peak(NEW)).abs().mean() < 0.5 * peak(NEW).std()


def test_the_factors_mend_a_wrong_outcome_model(blind_models):
    policy = learn(offers(2_500), candidate="offer")
    assert policy.model_weight_ < 0.5
    assert (policy.recommend(NEW).candidate == best_offer(NEW)).mean() > 0.8
    assert f"{1 - policy.model_weight_:.0%}, as learned on held-out rows" in policy._repr_html_()


def test_a_right_outcome_model_keeps_most_of_the_say():
    assert 0.6 < learn(offers(1_500), candidate="offer").model_weight_ < 1


@pytest.mark.slow
def test_two_towers_find_a_surface_that_the_program_cannot(blind_models, tmp_path):
    policy = learn(offers(5_000), candidate="offer")
    each = {name: policy.recommend(NEW, candidates=[name]).effect_y for name in ("red", "green")}
    truth = 2.0 * (best_offer(NEW) == "red") - 2.0 * (best_offer(NEW) == "green")
    assert np.corrcoef(each["red"] - each["green"], truth)[0, 1] > 0.85
    mixture = policy._fit.fitted.models.outcomes[0]
    assert mixture.moments(policy.encode()[:5])[1].isfinite().all()
    policy.save(tmp_path / "policy.cppl")
    loaded = cp.load(tmp_path / "policy.cppl")
    pd.testing.assert_frame_equal(loaded.recommend(NEW), policy.recommend(NEW))


@pytest.fixture(scope="module")
def confounded():
    rng, log = subjects(1_500)
    log["t"] = log.a + rng.logistic(size=len(log)) > 0
    log["offer"] = np.where(log.b + rng.logistic(size=len(log)) > 0, "red", "blue")
    log["dose"] = log.a + rng.normal(size=len(log))
    log["density"] = stats.norm.pdf(log.dose - log.a)
    log["y"] = log.a + log.t + rng.normal(size=len(log))
    return learn(log, treatment="t", candidate="offer", dose="dose", dose_propensity="density")


def test_the_exported_propensity_models_are_the_fitted_ones(confounded):
    models, log = confounded.assignment_, confounded.encode()
    logging, x = confounded._fit.fitted.models.logging, log.x.double()

    def chances(model, site, *given):
        params = {key: value.double() for key, value in models.params.items()}
        return poutine.trace(poutine.condition(model, params)).get_trace(*given).nodes[site]["fn"]

    torch.testing.assert_close(chances(models.arm, "treated", x).probs, logging.treated(log))
    torch.testing.assert_close(
        chances(models.candidate, "candidate", x).probs, logging.options(log)
    )
    described = torch.cat([x, log.options[log.option, 2:]], 1)
    dose = chances(models.dose, "dose", described).probs
    torch.testing.assert_close(dose, logging.bins(x, log.options[log.option]))


def test_the_arm_model_rests_at_the_mode_of_the_priors_that_it_declares(confounded):
    models, log = confounded.assignment_, confounded.encode()
    own = {k: v.clone().requires_grad_() for k, v in models.params.items() if k.startswith("arm_")}
    model = poutine.trace(poutine.condition(models.arm, own))
    height = model.get_trace(log.x.double(), log.treated.double()).log_prob_sum()
    gradient = torch.cat([part.flatten() for part in torch.autograd.grad(height, [*own.values()])])
    covariance = confounded._fit.fitted.models.logging.arm.best.covariance
    assert gradient @ covariance @ gradient / 2 < 0.5  # nats that a Newton step would gain


def test_training_weights_rows_by_a_known_dose_propensity(confounded):
    policy, log = confounded._fit.fitted.policy, confounded.encode()[:200]
    recorder = Recorder(policy.decision, policy.action_set, None, doubly_robust=True)
    doubled = replace(log, known=replace(log.known, dose=2 * log.known.dose))
    usual, halved = (recorder(rows, policy.models).inverse for rows in (log, doubled))
    assert usual.any()
    torch.testing.assert_close(usual, 2 * halved)


def test_the_group_lasso_prior_is_a_density_that_its_draws_follow():
    prior = GroupLaplace(torch.full((3,), 0.5, dtype=torch.float64))

    def shell(length):
        return 4 * np.pi * length**2 * float(prior.log_prob(torch.tensor([length, 0, 0])).exp())

    assert integrate.quad(shell, 0, 30)[0] == pytest.approx(1, abs=1e-4)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        lengths = prior.sample((20_000,)).norm(dim=-1)
    assert lengths.mean() == pytest.approx(integrate.quad(lambda r: r * shell(r), 0, 30)[0], 0.02)


@pytest.mark.slow
def test_contenders_give_the_whole_catalogues_plan_and_yield_to_bans(tmp_path):
    rng, names = np.random.default_rng(0), ["x0", "x1"]
    catalogue = pd.DataFrame({"trait": rng.normal(size=1_200)})
    log = pd.DataFrame(rng.normal(size=(8_000, 2)), columns=names)
    log = log.assign(t=rng.random(len(log)) < 0.7, offer=rng.integers(1_200, size=len(log)))
    log["y"] = log.t * catalogue.trait.to_numpy()[log.offer] * log.x0 + rng.normal(size=len(log))
    roles = {"treatment": "t", "candidate": "offer", "candidate_features": ["trait"]}
    policy = cp.CTPM(**roles, covariates=names, maximize=cp.Effect("y") - cp.Cost(0.5))
    new = log[:300]
    plan = policy.fit(log, candidates=catalogue).recommend(new)
    contenders = policy._fit.fitted.policy.action_set.contenders
    assert len(contenders) < len(catalogue) / 2
    assert plan.score.mean() > 0.99 * policy.recommend(new, candidates=catalogue).score.mean()
    labels = np.array(policy._fit.schema.actions.labels)
    eligible = pd.DataFrame(True, new.index, labels)
    eligible[labels[contenders - 1]] = False
    others = policy.recommend(new, eligible=eligible)
    assert others.treat.any() and not others.candidate.isin(labels[contenders - 1]).any()
    policy.save(tmp_path / "policy")
    assert cp.load(tmp_path / "policy").recommend(new).equals(plan)


def test_a_tower_that_fails_in_training_is_trained_again(monkeypatch):
    market = cp.datasets.make_market("simple", 3_000)
    roles = {"covariates": tuple(market.covariates), "treatment": "treated"}
    log = tables.learn(market.log, outcomes=("revenue",), **roles)[1]
    likelihood = Likelihood.of(log, log.y[:, 0], Family.of(log.y[:, 0]))
    descended, rates = tower_training._descended, []

    def with_a_failure(*arguments):
        rates.append(arguments[-2])
        trained = descended(*arguments)
        trained[1:2] = 0
        return trained

    monkeypatch.setattr(tower_training, "_descended", with_a_failure)
    rng, rows = np.random.default_rng(0), [torch.arange(len(log))] * 3
    program, start = tower_training.untrained_towers(likelihood, rng)
    with torch.no_grad():
        members = tower_training.train_towers(program, start, rows, likelihood, 5.0, 1, rng)
    values = [program.compute(program.unpack(m), log.inputs(torch.float32)) for m in members]
    errors = [(value - likelihood.y).square().mean() for value in values]
    assert rates == [tower_training.RATE, tower_training.RATE / 2]
    assert errors[1] < 1.1 * errors[0] < 0.9
