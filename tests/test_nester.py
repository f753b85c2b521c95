"""NESTER's statistical claims, through its public interface."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta
from pyro.ops.stats import split_gelman_rubin

import causal_ppl as cp
from causal_ppl.models import Add, Affine, Constant, Grammar, Leaf, Prior

SIMPLE = Grammar(without=("subset", "exp"))


def people(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"age": rng.integers(20, 80, n), "smoker": rng.random(n) < 0.4, "bmi": rng.normal(26, 4, n)}
    )
    data["chance"] = 1 / (1 + np.exp(-(data.age - 50) / 25))
    data["drug"] = rng.random(n) < data.chance
    data["truth"] = 6.0 * ((data.age > 54) & data.smoker)
    data["pressure"] = 100 + 0.3 * data.age + data.drug * data.truth + rng.normal(size=n)
    return data


def fit(data, **settings):
    roles = {"treatment": "drug", "outcome": "pressure", "covariates": ["age", "smoker", "bmi"]}
    return cp.NESTER(**roles | settings, progress=False).fit(data)


def fit_study(surface, n=None, **settings):
    study = cp.datasets.make_study(surface, n)
    return study, cp.NESTER(**study.roles, progress=False, **settings).fit(study.data)


def within(table, truth, errors=3.5):
    return (np.abs(table.estimate - truth) <= errors * table.sd).all()


@pytest.fixture(scope="module")
def data():
    return people()


@pytest.fixture(scope="module")
def model(data):
    return fit(data)


def test_the_program_reads_in_column_names_and_original_units(model):
    assert "if drug and age > 54 and smoker: " in str(model.program_)
    line = next(
        line for line in model.program_.effect_lines if line.startswith("if age > 54 and smoker")
    )
    assert float(line.split(": ")[1]) == pytest.approx(6, abs=0.4)
    assert model.program_.stability.stability["if drug and age > 54 and smoker"] > 0.9


def test_the_programs_weights_sum_to_one(model):
    assert list(model.programs_) == ["program", "loss", "structural_cost", "weight"]
    assert model.programs_.weight.sum() == pytest.approx(1)


def test_effects_recover_the_truth_and_equal_the_difference_of_predictions(model):
    new = people(500, seed=1)
    effect = model.effect(new)
    assert np.sqrt(np.mean((effect.estimate - new.truth) ** 2)) < 0.2
    difference = model.predict(new, True).estimate - model.predict(new, False).estimate
    np.testing.assert_allclose(effect.estimate, difference, atol=1e-8)


@pytest.mark.parametrize("target", ["all", "treated", "control", "overlap"])
def test_each_target_averages_over_its_own_population(model, data, target):
    weight = {"all": 1 + 0 * data.age, "treated": data.drug, "control": ~data.drug}.get(
        target, data.chance * (1 - data.chance)
    )
    assert within(model.average_effect(target=target), np.average(data.truth, weights=weight), 2)


def test_group_effects_average_to_the_overall_one(model, data):
    groups = model.average_effect(by="smoker")
    assert within(groups, data.groupby("smoker").truth.mean().to_numpy())
    assert np.average(groups.estimate, weights=groups.n) == pytest.approx(
        model.average_effect().estimate.iloc[0]
    )


def test_the_ratio_is_that_of_the_average_outcomes(model):
    control, treated = model.average_outcome().estimate
    assert model.average_effect(scale="ratio").estimate.iloc[0] == pytest.approx(treated / control)


def test_the_average_effect_survives_a_useless_outcome_model(data):
    crude = data.groupby("drug").pressure.mean().diff().iloc[1]
    assert crude > data.truth.mean() + 3
    for propensity in (None, "chance"):
        table = fit(data, program=Constant(), propensity=propensity).average_effect()
        assert within(table, data.truth.mean())
        assert table.upper.iloc[0] < crude


@pytest.mark.slow
def test_nhefs_gives_the_textbook_effect():
    nhefs = cp.datasets.load_nhefs()
    model = cp.NESTER(**nhefs.roles, progress=False).fit(nhefs.data)
    assert model.average_effect().estimate.iloc[0] == pytest.approx(3.45, abs=0.4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"program": name} for name in ("tarnet", "cfr", "dragonnet")]
    + [{"grammar": "paper", "max_depth": 2}],
)
def test_the_papers_programs_find_the_effect(settings):
    data = people(600)
    effect = fit(data, **settings).effect(data).estimate
    # Dragonnet reads only the treatment's parents, so it can find the part that age explains.
    limit = 0.9 if settings == {"program": "dragonnet"} else 0.7
    assert np.sqrt(np.mean((effect - data.truth) ** 2)) < limit * data.truth.std()


@pytest.mark.slow
def test_with_no_effect_the_best_program_seldom_has_one_and_intervals_stay_open():
    found = []
    for seed in range(8):
        study = cp.datasets.make_study("clusters_no_effect", 600, random_state=seed)
        model = cp.NESTER(**study.roles, grammar=SIMPLE, progress=False).fit(study.data)
        found.append(model.program_.has_effect)
        assert model.effect(study.data).sd.min() > 0.5 * model.average_effect().sd.iloc[0]
    assert sum(found) <= 2


@pytest.mark.slow
def test_a_few_large_purchases_do_not_pass_for_an_effect():
    studies = (cp.datasets.make_study("spend_no_effect", 4000, random_state=s) for s in range(8))
    models = (cp.NESTER(**study.roles, progress=False).fit(study.data) for study in studies)
    assert sum(model.program_.has_effect for model in models) <= 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "printed"),
    [
        (lambda u, v: 5.0 * (u + v > 0.3), "sigmoid("),
        (lambda u, v: 5 * np.exp(-(u**2 + v**2)), "kernel("),
    ],
)
def test_an_effect_along_no_axis_is_found_and_named(shape, printed):
    data = people(2000)
    truth = shape((data.age - 50) / 17, (data.bmi - 26) / 4)
    data["pressure"] += data.drug * (truth - data.truth)
    model = fit(data, grammar=Grammar(without=("subset",)))
    assert printed in model.program_.effect
    assert np.sqrt(np.mean((model.effect(data).estimate - truth) ** 2)) < 0.25 * truth.std()


@pytest.mark.slow
def test_average_effect_intervals_cover():
    covered = []
    for seed in range(30):
        data = people(300, seed)
        table = fit(data, program=Add(Constant(), Affine())).average_effect(prob=0.8)
        covered.append(table.lower.iloc[0] < 6 * 0.4 * 25 / 60 < table.upper.iloc[0])
    assert 18 <= sum(covered) <= 29


@pytest.mark.slow
def test_several_arms_keep_their_labels():
    study, model = fit_study("several_arms", grammar=SIMPLE)
    table = model.average_effect()
    assert within(table, pd.Series(study.average_effect)[table.index])
    with pytest.raises(ValueError, match="treatment="):
        model.effect(study.data)


@pytest.mark.slow
def test_a_dose_response_is_curved_for_each_person_and_for_the_population():
    study, model = fit_study("dose_peaked", 1200)
    curve = model.average_outcome(doses=[0.1, 0.3, 0.5, 0.7, 0.9])
    assert model.treatment_type_ == "continuous"
    assert within(curve, [study.mean(study.data, dose).mean() for dose in curve.index])
    truth = study.mean(study.data, 0.3) - study.mean(study.data, 0.7)
    error = model.effect(study.data, 0.3, 0.7).estimate - truth
    assert np.sqrt(np.mean(error**2)) < 0.6 * truth.std()
    assert not model.predict(study.data, 5.0).supported.any()


@pytest.mark.slow
@pytest.mark.parametrize(("surface", "family"), [("binary", "bernoulli"), ("counts", "count")])
def test_linked_families_estimate_effects_on_the_mean(surface, family):
    study, model = fit_study(surface, grammar=SIMPLE)
    assert model.family_ == family
    assert model.predict(study.data).lower.min() >= 0
    average = model.average_effect()
    assert within(average, study.average_effect)
    assert within(average, model.effect(study.data).estimate.mean(), 1.5)


def test_student_noise_is_sharper_under_heavy_tails():
    program = Add(Constant(), Affine(), Affine(columns=["treatment"], scale=1.0))
    fits = [
        fit_study("heavy_tails", 1000, program=program, family=f) for f in ("normal", "student")
    ]
    normal, student = (model.effect(study.data).sd.mean() for study, model in fits)
    assert student < normal


def test_auto_family_keeps_the_effect_on_mostly_zero_spend():
    rng, data = np.random.default_rng(0), people(12_000)
    data["drug"] = rng.random(len(data)) < 0.5
    data["pressure"] = (rng.random(len(data)) < 0.005 + 0.015 * data.drug) * rng.lognormal(
        4, 0.6, len(data)
    )
    effect = fit(data, grammar=SIMPLE).effect(data).estimate.mean()
    assert effect == pytest.approx(data.groupby("drug").pressure.mean().diff().iloc[1], rel=0.1)


@pytest.mark.slow
def test_nuts_and_laplace_match_the_closed_form_on_a_linear_program():
    data = people(200)
    program = Add(Constant(scale=30.0), Affine(columns=["age", "drug"], scale=30.0))
    laplace, nuts = (fit(data, program=program, inference=how) for how in ("laplace", "nuts"))
    design = np.column_stack([np.ones(200), data.age, data.drug])
    noise = (
        laplace.program_.mixture.best.noise.scale.numpy()[data.drug.astype(int)]
        * data.pressure.std()
    )
    covariance = np.linalg.inv(design.T @ (design / noise[:, None] ** 2))
    mean = (covariance @ design.T @ (data.pressure / noise**2))[2]
    for model, tolerance in ((laplace, 1e-3), (nuts, 0.1)):
        effect = model.effect(data.head(1)).iloc[0]
        assert effect.estimate == pytest.approx(mean, abs=tolerance * effect.sd)
        assert effect.sd == pytest.approx(covariance[2, 2] ** 0.5, rel=tolerance)


@pytest.mark.slow
def test_nuts_on_a_searched_program_mixes_and_agrees_with_laplace():
    study = cp.datasets.make_study("binary", 600)
    laplace, nuts = (
        cp.NESTER(**study.roles, grammar=SIMPLE, inference=how, progress=False).fit(study.data)
        for how in ("laplace", "nuts")
    )
    chains = nuts.program_.mixture.chains
    assert split_gelman_rubin(chains.draws).max() <= 1.01
    assert not chains.stats["diverging"].any()
    first, second = (model.predict(study.data, 1) for model in (laplace, nuts))
    assert ((first.estimate - second.estimate).abs() < 0.5 * first.sd).all()
    # Near 0 and 1 the posterior of a probability is skewed, which the delta method cannot follow.
    assert (second.sd / first.sd)[first.estimate.between(0.15, 0.85)].between(0.8, 1.3).all()


class Ripple(Leaf):
    def priors(self):
        return {"rate": Prior((len(self.columns),), 3.0, start=4.0), "height": Prior(start=0.1)}

    def compute(self, params, inputs):
        return params["height"] * torch.sin(inputs.project(self.columns, params["rate"]))


def test_a_users_primitive_is_searched_printed_and_gets_a_posterior():
    data = people(800)
    truth = 3 * np.sin(4.3 * (data.bmi - data.bmi.mean()) / data.bmi.std())
    data["pressure"] = data.drug * truth + np.random.default_rng(0).normal(size=800)
    model = fit(data, grammar=SIMPLE.adding(Ripple(columns=["bmi"])))
    effect = model.effect(data)
    assert "ripple(bmi)" in model.program_.effect
    assert np.sqrt(np.mean((effect.estimate - truth) ** 2)) < 0.3
    assert effect.sd.between(0.01, 1).all()


def test_model_works_with_pyros_own_tools():
    model = fit(people(100), program=Add(Constant(), Affine()))
    pyro_model, mean = model.model_, model.predict(people(100)).estimate
    with pyro.get_param_store().scope():
        guide = AutoDelta(pyro_model)
        svi = SVI(pyro_model, guide, pyro.optim.Adam({"lr": 0.05}), Trace_ELBO())
        for _ in range(200):
            svi.step()
        fitted = Predictive(pyro_model, guide=guide, num_samples=1)()["mean"].squeeze()
    np.testing.assert_allclose(fitted, mean, atol=0.1)
    mcmc = MCMC(NUTS(pyro_model, max_tree_depth=4), 40, 40, disable_progbar=True)
    mcmc.run()
    sampled = Predictive(pyro_model, mcmc.get_samples())()["mean"].mean(0).squeeze()
    np.testing.assert_allclose(sampled, mean, atol=1.0)
