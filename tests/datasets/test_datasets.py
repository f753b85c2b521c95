"""The simulators agree with their own truth, and the loaders with published figures."""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from causal_ppl import datasets
from causal_ppl.datasets import make_market, make_study
from causal_ppl.datasets._allocation import allocate

DATA = Path(__file__).parents[3] / "shared" / "data"
TWO_ARMS = [*datasets.SURFACES, *datasets.RESERVED_SURFACES, "counts", "spend_no_effect"]
CURVES = ["dose_peaked", "dose_saturating", "dose_confounded", "several_arms"]
SMALL_MARKETS = ["simple", "dose_peaked", "dose_bound", "no_effect", "constant"]


def local(name):
    if not (DATA / name).exists():
        pytest.skip(f"needs a copy of the public data at ../shared/data/{name}")
    return DATA / name


def assert_centred(values):
    assert abs(np.mean(values)) <= 4 * np.std(values) / np.sqrt(len(values))


def logged_plan(log):
    return log.rename(columns={"treated": "treat", "offer": "candidate"})


@pytest.mark.parametrize("surface", TWO_ARMS + CURVES)
def test_outcomes_scatter_around_the_true_mean(surface):
    study = make_study(surface, 20_000)
    mean = study.mean(study.data, study.data.treatment)
    assert_centred(study.data.outcome - mean)
    assert_centred((study.data.outcome - mean) * (mean - mean.mean()))


@pytest.mark.parametrize("surface", ["segments", "binary", "clusters"])
def test_average_effect_is_the_mean_of_the_row_effects(surface):
    study = make_study(surface, 20_000)
    assert_centred(study.effect - study.average_effect)


def test_a_surface_without_an_effect_is_still_confounded():
    study = make_study("no_effect")
    assert not study.effect.any()
    assert study.data.groupby("treatment").outcome.mean().diff()[1] > 0.5


def test_the_seed_fixes_the_rows_and_padding_leaves_them_alone():
    study, padded = make_study("smooth"), make_study("smooth", n_covariates=30)
    pd.testing.assert_frame_equal(padded.data[study.data.columns], study.data)
    assert len(padded.covariates) == 30
    assert not make_study("smooth", random_state=1).data.equals(study.data)


def test_clusters_are_randomised_whole():
    study = make_study("clusters")
    arms = study.data.groupby(study.roles["cluster"]).treatment.mean()
    assert arms.value_counts().to_dict() == {0: 20, 1: 20}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_study("smoth"), "Choose from .*smooth"),
        (lambda: make_market("smoth"), "Choose from .*smooth"),
        (lambda: make_study("smooth", n_covariates=3), "at least 10"),
        (lambda: (s := make_study("several_arms")).mean(s.data, 1), "one of .*letter"),
        (lambda: (m := make_market("simple", 9)).oracle(m.log, -1), "not be negative"),
        (lambda: datasets.load_acic(0), "from 1 to 10"),
    ],
)
def test_bad_arguments_name_the_valid_ones(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "name", [*datasets.MARKETS, *datasets.RESERVED_MARKETS, *datasets.DENSE_MARKETS, *SMALL_MARKETS]
)
def test_a_log_agrees_with_its_propensities_and_effects(name):
    market = make_market(name, 10_000)
    log, treated = market.log, market.log.query("treated == 1")
    assert_centred(log.treated / log.p_treated - 1)
    assert_centred(log.cost - market.effects(log, logged_plan(log)).cost)
    assert not log.cost[log.treated == 0].any()
    assert log.filter(regex="offer|dose")[log.treated == 0].isna().all(axis=None)
    if "offer" in log:
        assert_centred(1 / treated.p_offer - len(market.candidates))
    if "dose" in log:
        assert_centred(treated.dose.between(0.1, 0.6) / treated.p_dose - 0.5)


def test_weighting_the_log_recovers_the_true_effect_on_revenue():
    market = make_market("simple", 200_000)
    log, plan = market.log, market.oracle(market.log)[0]
    weight = log.treated / log.p_treated - (1 - log.treated) / (1 - log.p_treated)
    assert_centred(plan.treat * weight * (log.revenue - 5) - market.effects(log, plan).revenue)


def test_a_fifth_of_doses_sit_on_each_bound():
    shares = make_market("dose_bound").log.dose.value_counts(normalize=True)
    assert shares[[0.0, 1.0]].tolist() == pytest.approx([0.2, 0.2], abs=0.01)


@pytest.mark.parametrize("name", ["smooth", "peaked", "rare", "thousand", "constant"])
def test_the_oracle_beats_the_log_and_spends_its_budget(name):
    market = make_market(name, 200)
    log = market.log
    best, logged = (market.effects(log, p) for p in (market.oracle(log)[0], logged_plan(log)))
    assert (best.revenue - best.cost >= logged.revenue - logged.cost - 0.01).all()
    budget = best.cost.sum() / 4
    plan, price = market.oracle(log, budget)
    assert 0.9 * budget < market.effects(log, plan).cost.sum() <= budget
    assert price > 0


@pytest.mark.parametrize("seed", range(3))
def test_no_plan_as_cheap_as_the_allocation_gains_more(seed):
    rng, rows = np.random.default_rng(seed), np.arange(6)
    gain, cost = rng.normal(1, 1, (6, 3)), rng.uniform(0, 2, (6, 3))
    chosen, _ = allocate([(gain[:2], cost[:2]), (gain[2:], cost[2:])], 2.5)
    gain, cost = np.pad(gain, ((0, 0), (0, 1))), np.pad(cost, ((0, 0), (0, 1)))
    plans = np.array(list(product(range(4), repeat=6)))
    as_cheap = plans[cost[rows, plans].sum(1) <= cost[rows, chosen].sum()]
    assert cost[rows, chosen].sum() <= 2.5
    assert gain[rows, chosen].sum() == pytest.approx(gain[rows, as_cheap].sum(1).max())


def test_ihdp():
    ihdp = datasets.load_ihdp(3, path=local("ihdp"))
    assert (len(ihdp.data), ihdp.is_test.sum(), len(ihdp.covariates)) == (747, 75, 25)
    assert ihdp.effect[ihdp.data.treatment == 1].mean() == pytest.approx(4, abs=0.01)
    assert set(ihdp.data.x14) == {0, 1}


def test_acic():
    acic = datasets.load_acic(2, path=local("acic2016"))
    assert (len(acic.data), acic.is_test.sum(), len(acic.covariates)) == (4802, 480, 58)
    assert acic.effect.std() < 1e-6
    assert acic.data.select_dtypes("category").shape[1] == 3


def test_twins():
    twins = datasets.load_twins(path=local("twins/Twin_data.csv.gz"))
    assert twins.effect.mean() == pytest.approx(-0.0161, abs=1e-4)
    assert np.sqrt(np.mean(twins.effect**2)) == pytest.approx(0.3195, abs=1e-4)
    assert twins.data.heavier.mean() == pytest.approx(0.5, abs=0.05)
    assert all(name.isidentifier() for name in twins.covariates)


def test_jobs():
    experiment = datasets.load_jobs(4, path=local("jobs")).data.query("experiment")
    assert experiment.groupby("trained").employed.mean().diff()[1] == pytest.approx(
        0.0779, abs=1e-4
    )


def test_ihdp_dose():
    ihdp = datasets.load_ihdp_dose(1, path=local("ihdp_dose/ihdp_dose.npz"))
    assert (ihdp.response.shape, ihdp.is_test.sum()) == ((747, 64), 276)


def test_hillstrom():
    emails = datasets.load_hillstrom(path=local("hillstrom/hillstrom.csv"))
    visits = emails.data.groupby(emails.treatment, observed=True)[emails.outcome].mean()
    assert visits[[emails.control, "Mens E-Mail"]].tolist() == pytest.approx([0.1062, 0.1828], 1e-3)


def test_karlan_zinman_has_the_adjusted_slope_within_risk_and_wave():
    loans = datasets.load_karlan_zinman(path=local("karlan_zinman/kz_demandelasts_aer08.dta.gz"))
    rows = loans.data.query("normrate_less == 1")
    rate = rows.offer4 - rows.groupby(["risk", "wave"], observed=True).offer4.transform("mean")
    assert rate.cov(rows.applied) / rate.var() == pytest.approx(-0.0027, abs=3e-4)
    assert loans.data[loans.covariates + loans.outcomes].notna().all(axis=None)


def test_census_leaves_out_the_columns_that_leak():
    census = datasets.load_census(path=local("census1990/USCensus1990.recoded50k.txt.gz"))
    assert len(census.data) == 4532
    assert not [name for name in census.covariates if "ncome" in name or "earning" in name]


def test_nhefs():
    nhefs = datasets.load_nhefs()
    assert (len(nhefs.data), len(nhefs.covariates)) == (1566, 9)
    assert nhefs.data.groupby("qsmk").wt82_71.mean().diff()[1] == pytest.approx(2.54, abs=0.005)
    assert list(nhefs.data.select_dtypes("category")) == ["education", "exercise", "active"]


def test_thornton():
    rows = datasets.load_thornton().data
    assert len(rows) == 4820 - 1986
    assert rows.groupby("any").got.mean().tolist() == pytest.approx([0.339, 0.789], abs=0.001)


def test_ponpare_on_made_up_rows(tmp_path):
    files = {
        "user_list": "SEX_ID,AGE,PREF_NAME,USER_ID_hash\n"
        "f,30,東京都,u1\nm,44,,u2\nm,45,東京都,u3\n",
        "coupon_list_train": "GENRE_NAME,PRICE_RATE,CATALOG_PRICE,DISCOUNT_PRICE,DISPPERIOD,"
        "large_area_name,ken_name,COUPON_ID_hash\n"
        "グルメ,50,3000,1500,3,関東,東京都,c1\nエステ,80,5000,1000,2,関西,大阪府,c2\n",
        "coupon_visit_train": "PURCHASE_FLG,VIEW_COUPON_ID_hash,USER_ID_hash\n"
        "1,c2,u1\n1,c1,u2\n1,c1,u3\n1,unlisted,u1\n" + "0,c1,u1\n" * 2000,
        "prefecture_locations": "\ufeffPREF_NAME,PREFECTUAL_OFFICE,LATITUDE,LONGITUDE\n"
        "東京都,新宿区,35.69,139.69\n大阪府,大阪市,34.69,135.52\n",
    }
    for name, text in files.items():
        (tmp_path / f"{name}.csv").write_text(text, encoding="utf-8")
    rows = datasets.load_ponpare(path=tmp_path, keep_non_purchases=0.25).data
    bought = rows.query("purchase == 1")
    assert bought[["user", "high_discount", "cost"]].to_numpy().tolist() == [
        ["u1", 1, 4000],
        ["u2", 0, 1500],
    ]
    assert bought.distance.tolist() == pytest.approx([395, np.nan], abs=2, nan_ok=True)
    assert len(rows) < 600
    assert rows.weight.sum() == pytest.approx(2002, rel=0.15)
