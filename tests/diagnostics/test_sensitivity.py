"""Bounds under a hidden confounder, against DoubleML and against a known truth."""

import doubleml
import numpy as np
import pandas as pd
import pytest
from doubleml.utils import DMLDummyClassifier, DMLDummyRegressor
from scipy.special import expit

import causal_ppl as cp
from causal_ppl.inference.estimation.estimands import MeanOutcome
from causal_ppl.models import Add, Affine, Constant


def study(effect: float, n: int = 3000) -> pd.DataFrame:
    """`seen` and `hidden` confound equally, and `noise` does nothing."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["seen", "hidden", "noise"])
    common = data.seen + data.hidden
    data["t"] = (rng.random(n) < expit(0.6 * common)).astype(int)
    return data.assign(y=0.5 * common + effect * data.t + rng.normal(size=n))


def fit(data: pd.DataFrame, covariates: list[str]) -> cp.NESTER:
    program = Add(Constant(), Affine(columns=[*covariates, "t"]))
    roles = {"treatment": "t", "outcome": "y", "covariates": covariates}
    return cp.NESTER(**roles, program=program, progress=False).fit(data)


@pytest.fixture(scope="module")
def real():
    return fit(study(2.0), ["seen", "noise"])


def peer(model: cp.NESTER, data: pd.DataFrame, score: str = "ATE") -> doubleml.DoubleMLIRM:
    """DoubleML on this model's cross-fitted predictions."""
    rows = model._analysis.rows(None)
    nuisance, data = model._analysis.nuisance(rows), data.iloc[rows.source]
    predictions = {
        "ml_g0": MeanOutcome(0).score(nuisance).plug_in.numpy(),
        "ml_g1": MeanOutcome(1).score(nuisance).plug_in.numpy(),
        "ml_m": nuisance.probability(1)[0].numpy()[:, None],
    }
    table = doubleml.DoubleMLData(data, "y", "t", list(model.covariates))
    irm = doubleml.DoubleMLIRM(table, DMLDummyRegressor(), DMLDummyClassifier(), score=score)
    return irm.fit(external_predictions={"t": predictions})


@pytest.mark.parametrize(("target", "score"), [("all", "ATE"), ("treated", "ATTE")])
def test_it_agrees_with_doubleml_on_the_same_scores(real, target, score):
    ours = real.sensitivity(target=target, cf_y=0.05, cf_d=0.1).loc[1, "given"]
    irm = peer(real, study(2.0), score).sensitivity_analysis(cf_y=0.05, cf_d=0.1, level=0.975)
    theirs = irm.sensitivity_params
    for side in ("lower", "upper"):
        assert ours[f"bound_{side}"] == pytest.approx(theirs["theta"][side][0], abs=1e-6)
        assert ours[side] == pytest.approx(theirs["ci"][side][0], abs=0.005)
    assert ours.robustness == pytest.approx(theirs["rv"][0], abs=1e-4)
    assert ours.robustness_interval == pytest.approx(theirs["rva"][0], abs=0.002)


@pytest.mark.parametrize("target", ["all", "treated", "control", "overlap"])
def test_with_no_confounder_it_is_the_average_effect(real, target):
    columns = ["estimate", "sd", "lower", "upper"]
    bare = real.sensitivity(target=target, prob=0.9).loc[1, "none"][columns]
    assert bare.tolist() == pytest.approx(
        real.average_effect(target=target, prob=0.9).loc[1, columns].tolist()
    )


def test_a_benchmark_is_what_refitting_without_the_covariate_shows(real):
    data = study(2.0)
    refitted = doubleml.utils.gain_statistics(peer(real, data), peer(fit(data, ["noise"]), data))
    ours = real.sensitivity(benchmark=["seen", "noise"]).loc[1]
    assert ours.cf_y["like seen"] == pytest.approx(refitted["cf_y"][0], rel=0.2)
    assert ours.cf_d["like seen"] == pytest.approx(refitted["cf_d"][0], rel=0.35)
    assert ours.cf_y["like noise"] < 0.01 and ours.cf_d["like noise"] < 0.01


def test_it_fires_on_an_effect_that_a_hidden_confounder_made():
    model = fit(study(0.0), ["seen", "noise"])
    rows = model.sensitivity().loc[1]
    assert rows.holds["none"] and not rows.holds["like seen"]
    assert any("as strong as seen could do that" in threat for threat in model.report().threats)


def test_it_is_quiet_on_a_large_real_effect(real):
    rows = real.sensitivity().loc[1]
    assert rows.holds.all()
    assert rows.lower["like seen"] < 2.0 < rows.lower["none"]


def test_the_robustness_values_are_where_the_bounds_reach_zero(real):
    row = real.sensitivity().iloc[0]
    for share, column in ((row.robustness, "bound_lower"), (row.robustness_interval, "lower")):
        reached = real.sensitivity(cf_y=share, cf_d=share).loc[1, "given"][column]
        assert reached == pytest.approx(0, abs=1e-8)


def test_covariates_can_be_benchmarked_together(real):
    assert real.sensitivity(benchmark=[["seen", "noise"]]).index[-1] == (1, "like seen + noise")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"benchmark": ["sen"]}, "Use some of 'seen'"), ({"cf_d": 1.0}, "`cf_d` is a share")],
)
def test_bad_arguments_are_refused(real, options, message):
    with pytest.raises(ValueError, match=message):
        real.sensitivity(**options)


@pytest.mark.parametrize("form", ["dummies", "copy"])
def test_columns_that_determine_each_other_are_benchmarked_together(form):
    data = study(1.0, 1500)
    data["seen"] = pd.cut(data.seen, [-9, -0.5, 0.5, 9], labels=[*"pqr"])
    alone = fit(data, ["seen", "noise"]).sensitivity().cf_y.max()
    columns = pd.get_dummies(data.seen)
    if form == "copy":
        columns = pd.DataFrame({"p": data.seen.cat.codes, "q": 2.5 * data.seen.cat.codes})
    model = fit(data.join(columns), [*columns, "noise"])
    assert model.sensitivity().cf_y.max() == pytest.approx(alone, rel=0.3)
    assert model.sensitivity(benchmark="p").cf_y[1, "like p"] == pytest.approx(alone, rel=0.3)
