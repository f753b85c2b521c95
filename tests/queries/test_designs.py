"""Under censoring, missing outcomes or an instrument, every call works, on any device and saved."""

import numpy as np
import pandas as pd
import pyro
import pytest
from fixtures.pretend_gpu import pretend_gpu
from pandas.testing import assert_frame_equal

import causal_ppl as cp

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")


def table(count, seed):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": rng.normal(size=count), "town": rng.choice(list("abc"), count)})
    rows["z"] = rng.integers(2, size=count)
    rows["t"] = rows.z * (rng.random(count) < 0.8)
    rows["y"] = rng.exponential(np.exp(rows.t * (0.5 + rows.age / 2)))
    stays = rng.random(count) < 0.8
    return rows.assign(event=stays, answer=rows.y.where(stays), shop=rows.index % 40)


LOG, NEW = table(600, 0), table(300, 1)
DESIGNS = {
    "censored": ({"event": "event", "horizon": 2}, "still followed"),
    "missing": ({"outcome": "answer", "missing": "at_random"}, "missing at random"),
    "instrument": ({"instrument": "z"}, "Exclusion: z changes y only by changing t"),
}


def fit(design, **more):
    roles = {"treatment": "t", "outcome": "y", "covariates": ["age", "town"], "cluster": "shop"}
    grammar = cp.models.Grammar(without=("subset", "exp", "kernel", "if"))
    return cp.NESTER(**roles | DESIGNS[design][0] | more, grammar=grammar).fit(LOG)


def answers(model):
    found = [model.effect(NEW), model.average_effect(), model.average_effect(NEW, by="town")]
    found += [model.overlap(), model.balance(), model.heterogeneity(), model.sensitivity()]
    found += [model.heterogeneity(NEW), model.explain().table]
    return found + ([model.survival_curves(), model.survival_curves(NEW)] if model.event else [])


@pytest.fixture(scope="module", params=DESIGNS)
def fitted(request):
    return request.param, fit(request.param)


@pytest.mark.slow
def test_a_saved_model_gives_the_same_answers_and_report(fitted, tmp_path):
    design, model = fitted
    model.save(tmp_path / "model")
    loaded = cp.load(tmp_path / "model")
    for found, expected in zip(answers(loaded), answers(model), strict=True):
        assert_frame_equal(found, expected)
    assert str(loaded.report()) == str(model.report())
    assert DESIGNS[design][1] in model.report(by="town").html
    assert loaded.get_params() == model.get_params()


def test_arviz_and_pyro_see_the_rows_that_have_an_outcome(fitted):
    design, model = fitted
    for data in None, NEW:
        tree = model.to_arviz(data, draws=200, row_effects=True)
        assert np.isfinite(tree["log_likelihood"]["outcome"]).all()
        assert np.isfinite(tree["posterior_predictive"]["outcome"]).all()
        average = model.average_effect(data).iloc[0]
        assert abs(tree["posterior"]["ensemble_effect"].mean() - average.estimate) < 3 * average.sd
    trace = pyro.poutine.trace(model.model_).get_trace()
    rows = LOG.answer.count() if design == "missing" else len(LOG)
    assert len(trace.nodes["outcome"]["value"]) == rows and trace.log_prob_sum().isfinite()


def test_plots_are_drawn(fitted):
    for plot in cp.plot.effects, cp.plot.program, cp.plot.calibration, cp.plot.sensitivity:
        ax = plot(fitted[1])
        assert ax.has_data() or ax.texts
    assert "Outcome" in fitted[1]._repr_html_()


@pytest.mark.slow
def test_another_device_gives_the_same(fitted):
    design, model = fitted[0], fit(fitted[0], cluster=None)
    with pretend_gpu():
        there = fit(design, cluster=None, device="cuda")
        found = answers(there)
        there.to_arviz(draws=10)
    for own, expected in zip(found, answers(model), strict=True):
        assert_frame_equal(own, expected, rtol=1e-3, atol=1e-4)
