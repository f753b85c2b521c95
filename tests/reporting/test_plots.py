"""Each plot draws its table on the given axes, whatever the columns are called."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

import causal_ppl as cp

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

# None of these parses as mathtext.
AGE, DOSE, GAIN, ARM = r"$\age$", r"$\off$", r"$\gain$", r"$\mail$"
FOR_POLICIES = {"atetp", "cost_curve", "doses", "embeddings", "policies"}


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 600
    data = pd.DataFrame({AGE: rng.normal(size=n), DOSE: rng.uniform(size=n)})
    data["site"], data["arm"] = rng.choice([AGE, "_b"], n), rng.choice(["none", ARM, "_c"], n)
    gain = (data.arm != "none") * (1 + data[AGE] + data[DOSE])
    return data.assign(**{GAIN: gain + rng.normal(0, 0.5, n)})


@pytest.fixture(scope="module")
def models(data):
    shared = {"covariates": [AGE, "site"], "progress": False}
    arms = {"treatment": "arm", "control": "none", **shared}
    profit = cp.Effect(GAIN) - cp.Cost(0.5)
    return {
        "arms": cp.NESTER(**arms, outcome=GAIN).fit(data),
        "dose": cp.NESTER(**shared, treatment=DOSE, outcome=GAIN).fit(data),
        "policy": cp.CTPM(**arms, dose=DOSE, maximize=profit, restarts=1).fit(data),
    }


def draw(plot, model, **options):
    canvas = FigureCanvasAgg(Figure(dpi=30))
    ax = canvas.figure.subplots()
    assert plot(model, ax, **options) is ax
    canvas.draw()
    return ax


@pytest.mark.parametrize("kind", ["arms", "dose", "policy"])
@pytest.mark.parametrize("name", cp.plot.__all__)
def test_a_plot_draws_or_says_why_not(models, name, kind):
    plot, model = getattr(cp.plot, name), models[kind]
    if name in FOR_POLICIES and kind != "policy":
        with pytest.raises(TypeError, match="needs a fitted CTPM"):
            plot(model)
    elif name == "survival":
        with pytest.raises((TypeError, ValueError), match=r"fitted NESTER|fitted with `event`"):
            plot(model)
    elif (name, kind) == ("dose_response", "arms"):
        with pytest.raises(ValueError, match="has no dose"):
            plot(model)
    else:
        assert draw(plot, model).has_data()


def test_effects_by_a_covariate_are_the_average_effects_of_its_groups(models):
    ax = draw(cp.plot.effects, models["arms"])
    assert ax.get_xlabel() == AGE
    drawn = next(line for line in ax.lines if line.get_label() == ARM).get_ydata()
    assert drawn == pytest.approx(models["arms"].average_effect(by=AGE).estimate[ARM].to_numpy())


def test_labels_appear_unchanged(models):
    ax = draw(cp.plot.effects, models["arms"], by="site")
    assert [text.get_text() for text in ax.get_xticklabels()] == [AGE, "_b"]
    assert {ARM, "_c"} <= {text.get_text().strip() for text in ax.get_legend().get_texts()}


def test_the_recommended_doses_are_high_where_more_is_better(models):
    logged, advised = (
        [bar.get_height() for bar in bars]
        for bars in draw(cp.plot.doses, models["policy"]).containers
    )
    assert sum(logged) == pytest.approx(1) and sum(advised[len(advised) // 2 :]) > 0.8


def test_an_estimate_without_an_interval_is_marked(models, data):
    alone = pd.Series(np.arange(len(data)) == 0, name="first")
    ax = draw(cp.plot.effects, models["arms"], by=alone)
    assert "no interval" in [text.get_text() for text in ax.get_legend().get_texts()]
