"""The export to ArviZ, judged by ArviZ's own functions."""

import arviz_stats as azs
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import causal_ppl as cp
from causal_ppl.inference.fitting import nuts
from causal_ppl.models import Add, Affine, Constant

ROLES = {"treatment": "arm", "control": "none", "covariates": ["a", "b"], "progress": False}
LINE = Add(Constant(), Affine(columns=["a", "b", "arm"]))


def trial(n: int = 400, seed: int = 0) -> pd.DataFrame:
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"], index=np.arange(n) + 1000)
    data["arm"] = rng.choice(["none", "mail"], n)
    step = (data.arm == "mail") * (1 + 0.5 * (data.b > 0))
    y = 100 + 10 * (data.a + step + rng.normal(size=n))
    return data.assign(y=y, won=(y > 105).astype(int), shop=np.arange(n) % 20)


@pytest.fixture(scope="module")
def model():
    return cp.NESTER(**ROLES, outcome="y").fit(trial())


@pytest.fixture(scope="module")
def tree(model):
    return model.to_arviz()


def test_the_groups_and_labels(tree):
    assert set(tree.children) == {
        *("posterior", "prior", "posterior_predictive", "prior_predictive"),
        *("log_likelihood", "observed_data"),
    }
    assert tree.posterior.average_effect.treatment.values.tolist() == ["mail"]
    pd.testing.assert_series_equal(
        tree.observed_data.outcome.to_series(), trial().y, check_names=False
    )


def test_summary_and_hdi_agree_with_the_table(model, tree):
    row = model.average_effect().iloc[0]
    summary = azs.summary(tree, var_names="average_effect", kind="stats", round_to="none").iloc[0]
    assert summary["mean"] == pytest.approx(row.estimate, abs=0.15 * row.sd)
    interval = azs.hdi(tree, var_names="average_effect", prob=0.95).average_effect.values.ravel()
    assert interval == pytest.approx([row.lower, row.upper], abs=0.4 * row.sd)


def test_independent_draws_are_one_chain_so_that_they_get_no_r_hat(tree):
    assert tree.posterior.sizes["chain"] == 1


def test_loo_and_the_predictions_are_in_the_outcomes_units(tree):
    assert azs.loo(tree).elpd / 400 == pytest.approx(-stats.norm(scale=10).entropy(), abs=0.12)
    drawn = tree.posterior_predictive.outcome
    rank = (drawn < tree.observed_data.outcome).mean(["chain", "draw"])
    assert stats.kstest(rank, "uniform").pvalue > 0.01
    assert tree.prior_predictive.outcome.std() > 2 * drawn.std()


def test_programs_can_be_compared(model, tree):
    other = model.to_arviz(program=len(model.programs_) - 1)
    table = azs.compare({"best": tree, "other": other})
    assert set(table.index) == {"best", "other"}
    # ArviZ 1.x rounds the table, so the gap is read from `loo` itself.
    assert 0 < abs(azs.loo(tree).elpd - azs.loo(other).elpd) < 20
    with pytest.raises(ValueError, match="`program` must be one of 0"):
        model.to_arviz(program=len(model.programs_))


def test_many_rows_are_sampled_down(model):
    large = model.to_arviz(trial(50_000, 1), draws=200, max_rows=500)
    assert large.log_likelihood.outcome.shape == (1, 200, 500)
    with pytest.raises(ValueError, match="Ask for fewer"):
        model.to_arviz(max_rows=1_000_000)


def test_clusters_are_left_out_whole():
    data = trial().assign(shop=lambda table: table.shop.map("shop {}".format))
    tree = cp.NESTER(**ROLES, outcome="y", cluster="shop", program=LINE).fit(data).to_arviz()
    density, means = tree.log_likelihood.outcome, tree.observed_data.outcome.to_series()
    assert means.to_dict() == pytest.approx(data.groupby("shop").y.mean().to_dict())
    assert stats.kstest(azs.loo_pit(tree).outcome, "uniform").pvalue > 0.01
    assert float(density.mean()) / 20 == pytest.approx(-stats.norm(scale=10).entropy(), abs=0.12)


def test_pareto_k_passes_a_logistic_regression_and_fails_a_network():
    line = cp.NESTER(**ROLES, outcome="won", program=LINE).fit(trial())
    network = cp.NESTER(**ROLES, outcome="y", program="tarnet").fit(trial(200))
    assert line.to_arviz().attrs["pareto_k"] < 0.7 < network.to_arviz().attrs["pareto_k"]
    assert any("Pareto k" in threat for threat in network.report().threats)


def test_nuts_exports_its_chains_and_agrees_with_laplace(monkeypatch):
    monkeypatch.setattr(nuts, "WARMUP", 50)
    monkeypatch.setattr(nuts, "DRAWS", 100)
    sampled, laplace = (
        cp.NESTER(**ROLES, outcome="y", program=LINE, inference=how).fit(trial()).to_arviz()
        for how in ("nuts", "laplace")
    )
    assert sampled.sample_stats.diverging.shape == (nuts.CHAINS, 100)
    assert not sampled.sample_stats.reached_max_treedepth.any()
    assert float(azs.bfmi(sampled).energy.min()) > 0.5
    # What the energy has beyond the potential is kinetic: a half for each of four parameters.
    kinetic = sampled.sample_stats.energy + sampled.sample_stats.lp
    assert float(kinetic.mean()) == pytest.approx(2, abs=0.3)
    assert float(azs.rhat(sampled, var_names="program_effect").program_effect.max()) < 1.1
    effects = [tree.posterior.program_effect for tree in (sampled, laplace)]
    assert float(effects[0].mean()) == pytest.approx(float(effects[1].mean()), abs=0.3)
    assert float(effects[0].std()) == pytest.approx(float(effects[1].std()), rel=0.25)


def test_a_loaded_model_exports_rows_only_if_it_is_given_some(model, tmp_path):
    model.save(tmp_path / "model.cppl")
    loaded = cp.load(tmp_path / "model.cppl")
    assert set(loaded.to_arviz().children) == {"posterior", "prior"}
    assert loaded.to_arviz(trial(150, 1)).log_likelihood.sizes["row"] == 150
    with pytest.raises(ValueError, match="holds no rows"):
        loaded.to_arviz(program=1)


def test_a_policys_values_are_named_draws_that_can_be_written(tmp_path):
    policy = cp.CTPM(**ROLES, maximize=cp.Effect("y") - cp.Cost(5.0), restarts=1).fit(trial())
    tree, row = policy.to_arviz(share=0.5), policy.evaluate(share=0.5).loc["learned", "objective"]
    draws = tree.posterior.value.sel(policy="learned", quantity="objective")
    assert float(draws.mean()) == pytest.approx(row.estimate, abs=0.15 * row.sd)
    summary = azs.summary(tree, kind="stats", round_to="none")
    assert summary.sd["value[learned, objective]"] == pytest.approx(row.sd, rel=0.2)
    interval = azs.hdi(tree, prob=0.9).value.sel(policy="learned", quantity="objective").values
    assert interval[0] < row.estimate < interval[1]
    tree.to_netcdf(tmp_path / "policy.nc", engine="h5netcdf")


def test_a_networks_laplace_draws_predict_as_well_as_the_fit():
    study = cp.datasets.make_study("smooth", 400)
    model = cp.NESTER(**study.roles, program="tarnet", progress=False).fit(study.data)
    drawn = model.to_arviz(draws=400)["posterior_predictive"]["outcome"].mean(("chain", "draw"))
    fitted = model.predict(study.data).estimate
    assert np.abs(drawn.to_numpy() - fitted).mean() < 0.1 * study.data.outcome.std()
