"""The ensemble of refits: what it predicts out of sample, and how it keeps effects in bounds."""

import numpy as np
import pandas as pd
import pytest
import torch
from fixtures.engine import likelihood_of, make_log
from pandas.testing import assert_frame_equal

import causal_ppl as cp
from causal_ppl.inference.estimation import cross_fitting
from causal_ppl.inference.search.outliers import without_wild_residuals

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")


def experiment(outcome, n=800, d=3, seed=0):
    """`outcome(table, rng)` gives y."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(n, d))).add_prefix("x").assign(t=rng.integers(2, size=n))
    return table.assign(y=outcome(table, rng)).set_axis(np.arange(n)[::-1] * 3)


def fit(table, **settings):
    roles = {"treatment": "t", "outcome": "y", "covariates": list(table.filter(like="x"))}
    return cp.NESTER(**roles, progress=False, **settings).fit(table)


@pytest.fixture
def two_refits(monkeypatch):
    monkeypatch.setattr(cross_fitting, "MANY_ROWS", 0)
    monkeypatch.setattr(cross_fitting, "FEWER_SPLITS", 1)


@pytest.fixture(scope="module")
def stepped():
    table = experiment(lambda d, rng: d.x1 + 2 * d.t * (d.x0 > 0) + rng.normal(size=len(d)))
    return table, fit(table, propensity=0.5)


def test_cross_fitted_scores_follow_their_formula_and_average_to_the_average_effect(stepped):
    table, model = stepped
    rows = model.cross_fitted()
    assert rows.index.equals(table.index)
    assert np.allclose(rows.effect, rows.outcome_treatment - rows.outcome_baseline)
    treated = table.t / rows.propensity * (table.y - rows.outcome_treatment)
    control = (1 - table.t) / (1 - rows.propensity) * (table.y - rows.outcome_baseline)
    assert np.allclose(rows.score, rows.effect + treated - control, atol=1e-5)
    assert rows.score.mean() == pytest.approx(model.average_effect().estimate.item())
    assert np.corrcoef(rows.effect, table.x0 > 0)[0, 1] > 0.9


def test_a_rows_own_outcome_does_not_pull_its_cross_fitted_prediction():
    table = experiment(lambda d, rng: rng.normal(size=len(d)), n=200, d=30)
    model = fit(table, program="tarnet")
    rows = model.cross_fitted()
    outside = rows.outcome_treatment.where(table.t == 1, rows.outcome_baseline)
    assert np.corrcoef(outside, table.y)[0, 1] < 0.15


def test_programs_are_ordered_and_weighted_by_their_scores(stepped):
    programs = stepped[1].programs_
    score = (programs.loss + programs.structural_cost).to_numpy()
    odds = np.exp(score[0] - score)
    assert len(programs) > 1
    assert (np.diff(score) >= 0).all()
    assert np.allclose(programs.weight, odds / odds.sum())


def test_a_true_part_is_stable_across_refits(stepped):
    assert stepped[1].program_.stability.filter(like="x0 >", axis=0).stability.max() > 0.8


def test_arviz_draws_each_rows_effect_from_the_ensemble(stepped):
    table, model = stepped
    drawn = model.to_arviz(row_effects=True, draws=4000, max_rows=50).posterior["effect"].squeeze()
    effect = model.effect(table.loc[drawn.row.values])
    assert np.abs((drawn.mean("draw").values - effect.estimate) / effect.sd).max() < 0.1
    assert np.allclose(drawn.std("draw"), effect.sd, rtol=0.15)
    assert "effect" not in model.to_arviz(draws=10).posterior


def test_groups_cut_from_in_sample_effects_are_refused_and_a_covariates_are_not():
    table = experiment(lambda d, rng: rng.normal(size=len(d)), n=400, d=20)
    model = fit(table, program="tarnet")
    fifths = pd.qcut(model.effect(table).estimate.rank(method="first"), 5)
    with pytest.raises(ValueError, match="own effects"):
        model.average_effect(by=fifths)
    assert len(model.average_effect(by=pd.qcut(table.x0, 5))) == 5


def test_rows_off_the_correlation_are_unsupported_and_their_effects_bounded(two_refits):
    def outcome(d, rng):
        d["x1"] = d.x0 + 0.2 * d.x1
        return rng.poisson(np.exp(0.5 + 2 * np.tanh(2 * (d.x0 - d.x1)) + 0.3 * d.t))

    table = experiment(outcome)
    model = fit(table)
    new = pd.DataFrame({"x0": [0.5, 2.0], "x1": [0.5, -2.0], "x2": 0.0})
    assert model.effect(table).supported.mean() > 0.99
    assert model.effect(new).supported.tolist() == [True, False]
    assert model.predict(new, 1).estimate.max() < 3 * table.y.max()


def test_an_exponential_link_levels_off_beyond_the_rows(two_refits, tmp_path):
    table = experiment(lambda d, rng: np.exp(d.x0 + d.t * 0.5) + 0.2 * rng.normal(size=len(d)))
    model = fit(table)
    new = pd.DataFrame({"x0": [1.5, 7.0], "x1": 0.0, "x2": 0.0})
    inside, outside = model.predict(new, 1).estimate
    assert inside == pytest.approx(np.exp(2), rel=0.05)
    assert outside < 3 * table.y.max()
    model.save(tmp_path / "model")
    assert_frame_equal(cp.load(tmp_path / "model").predict(new, 1), model.predict(new, 1))


@pytest.mark.slow
def test_intervals_are_wider_where_the_noise_is_greater(two_refits, tmp_path):
    def outcome(d, rng):
        return d.x0 + d.t * (1 + d.x0) + np.exp(d.x0) * rng.normal(size=len(d))

    model = fit(experiment(outcome, n=3000))
    new = pd.DataFrame({"x0": [-1.0, 1.0], "x1": 0.0, "x2": 0.0})
    effect = model.effect(new)
    assert effect.sd[1] > 1.5 * effect.sd[0]
    assert (np.abs(effect.estimate - [0, 2]) < 3 * effect.sd).all()
    model.save(tmp_path / "model")
    assert_frame_equal(cp.load(tmp_path / "model").effect(new), effect)


def test_spend_with_many_zeros_is_an_amount_and_its_mean_effect_is_unbiased(two_refits):
    """The treatment changes the size of purchases alone, which a Tweedie does not assume."""

    def outcome(d, rng):
        buys = rng.random(len(d)) < 0.2 + 0.2 * (d.x0 > 0)
        return buys * rng.lognormal(np.log(20 + 20 * d.t) - 0.5, 1)

    table = experiment(outcome, n=6000)
    model = fit(table)
    assert model.family_ == "amount"
    assert model.effect(table).estimate.mean() == pytest.approx(6, abs=1.5)
    assert model.predict(table, 0).lower.min() >= 0


@pytest.mark.slow
def test_wide_networks_are_taken_only_where_the_rows_call_for_them(two_refits, tmp_path):
    def kinked(d):
        return np.abs(d.x0 + d.x1 - d.x2) - np.maximum(d.x3 - d.x4, 0)

    def outcome(d, rng):
        return np.abs(d.x1 + d.x4) + d.t * kinked(d) + 0.1 * rng.normal(size=len(d))

    table = experiment(outcome, n=9000, d=5)
    model = fit(table)
    effect = model.effect(table)
    assert "network_1(" in str(model.program_)
    assert np.sqrt(np.mean((effect.estimate - kinked(table)) ** 2)) < 0.06
    model.save(tmp_path / "model")
    assert_frame_equal(cp.load(tmp_path / "model").effect(table), effect)
    plain = experiment(lambda d, rng: d.x0 + d.t + rng.normal(size=len(d)), n=9000, d=5)
    assert "network" not in str(fit(plain).program_)


@pytest.mark.slow
def test_a_bounded_outcome_gets_a_saturating_link(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(1_500, 3))).add_prefix("x")
    index, t = table.x0 + table.x1 - table.x2, rng.integers(2, size=1_500)
    scores = [100 / (1 + np.exp(-index - arm)) for arm in (0, 1)]
    table = table.assign(t=t, y=(np.choose(t, scores) + 2 * rng.normal(size=1_500)).clip(0, 100))
    model = cp.NESTER(treatment="t", outcome="y", covariates=["x0", "x1", "x2"]).fit(table)
    assert model.program_.title.startswith("logit(")
    found = model.effect(table)
    assert np.sqrt(np.mean((found.estimate - scores[1] + scores[0]) ** 2)) < 0.6
    model.save(tmp_path / "model")
    pd.testing.assert_frame_equal(cp.load(tmp_path / "model").effect(table), found)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")
def test_a_step_that_only_controls_show_is_not_taken_for_an_effect():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 1_500))
    t = (a < 0.3) * rng.integers(2, size=1_500)
    y = 5 * (a > 0.6) + t * (2 * (b > 0) + 2 * (b > 1) + 2 * (b < -1)) + rng.normal(size=1_500)
    table = pd.DataFrame({"a": a, "b": b, "t": t, "y": y})
    effect = cp.NESTER(treatment="t", outcome="y", covariates=["a", "b"]).fit(table).effect(table)
    assert abs(effect.estimate[a > 0.6].mean() - effect.estimate[a < 0.3].mean()) < 0.4


def test_rules_are_chosen_without_the_pull_of_wild_rows():
    likelihood = likelihood_of(make_log(lambda x, t, rng: rng.normal(size=len(x)), n=200))
    value, noise = torch.zeros_like(likelihood.y), likelihood.first_noise()
    assert without_wild_residuals(likelihood, value, noise) is likelihood
    value[0] = -100.0
    clipped = without_wild_residuals(likelihood, value, noise).y
    assert (clipped - value)[0] == pytest.approx(6 * likelihood.scale(noise)[0])
    assert clipped[1:].equal(likelihood.y[1:])
