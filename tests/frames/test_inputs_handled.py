"""Awkward input that must be handled."""

import datetime
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pyarrow
import pytest
import torch
from fixtures.tables import (
    COVARIATES,
    SMALL_GRAMMAR,
    answers,
    assert_same_log,
    ctpm,
    learn,
    make_log,
    nester,
)
from pandas.testing import assert_frame_equal

import causal_ppl as cp

CLEAN, NEW = make_log(), make_log(120, seed=1)
DAYS = pd.Timestamp("2020-01-01") + pd.to_timedelta(CLEAN.age, "D")


def searching(**settings):
    return nester(grammar=SMALL_GRAMMAR, **settings)


@pytest.fixture(scope="module", params=[searching, ctpm])
def make(request):
    return request.param


@pytest.fixture(scope="module")
def model(make):
    return make().fit(CLEAN)


def effects(model, data):
    return answers(model, data)["estimate" if isinstance(model, cp.NESTER) else "effect_sales"]


def test_a_missing_value_in_a_complete_column_stands_for_its_median_and_is_not_supported(model):
    median = model._analysis.schema.covariates.encoders[0].fill
    assert median == pytest.approx(CLEAN.age.median(), abs=1)
    for missing in (np.nan, None, pd.NA):
        with pytest.warns(cp.CausalWarning, match="'age' is missing in 120 of 120 rows"):
            found = answers(model, NEW.assign(age=missing))
        assert_frame_equal(found, answers(model, NEW.assign(age=median)).assign(supported=False))


def test_missing_values_are_encoded_alike_at_fit_and_later():
    gaps = CLEAN.assign(spend=CLEAN.spend.mask(CLEAN.index < 30), region=CLEAN.region[20:])
    schema, log = learn(gaps)
    names = [feature.name for feature in schema.covariates.features]
    assert {"spend is missing", "region is missing"} <= set(names)
    assert (log.x[:, names.index("spend is missing")] > 0).tolist() == gaps.spend.isna().tolist()
    assert schema.covariates.encode(gaps.head(5).assign(region=" "))[0].equal(log.x[:5])


def test_an_unseen_level_is_a_rare_level_with_a_warning(model):
    with pytest.warns(cp.CausalWarning, match=r"'region'.*not seen at fit.*'east'") as caught:
        assert np.isfinite(effects(model, NEW.assign(region="east"))).all()
    assert caught[0].filename.endswith("tables.py")


def test_rare_levels_share_an_encoding_and_need_no_warning():
    table = CLEAN.assign(region=CLEAN.region.mask(CLEAN.index < 2, "isle"))
    with warnings.catch_warnings(action="error"):
        schema, log = learn(table)
    with pytest.warns(cp.CausalWarning, match="'east'"):
        assert schema.covariates.encode(table.head(2).assign(region="east"))[0].equal(log.x[:2])


def test_accents_match_however_they_are_composed():
    schema, log = learn(CLEAN.replace("west", "Gen\u00e8ve"))
    assert schema.covariates.encode(CLEAN.replace("west", "Gene\u0300ve"))[0].equal(log.x)
    arms = CLEAN.mailed.map({0: "none", 1: "caf\u00e9"})
    arms[arms.index[arms != "none"][:9]] = "cafe\u0301"
    assert learn(CLEAN.assign(mailed=arms), control="none")[1].option.equal(log.option)


TIMES = {
    "dates": DAYS,
    "seconds": DAYS.astype("datetime64[s]"),
    "time zone": DAYS.dt.tz_localize("Asia/Tokyo"),
    "date objects": DAYS.dt.date,
    "arrow dates": DAYS.dt.date.astype(pd.ArrowDtype(pyarrow.date32())),
    "arrow times": DAYS.astype(pd.ArrowDtype(pyarrow.timestamp("ms"))),
    "periods": DAYS.dt.to_period("D"),
    "durations": DAYS - DAYS.min(),
    "duration objects": (DAYS - DAYS.min()).astype(object),
    "arrow durations": (DAYS - DAYS.min()).astype(pd.ArrowDtype(pyarrow.duration("s"))),
}


@pytest.mark.parametrize("form", TIMES)
def test_dates_and_durations_are_numbers(form):
    known = CLEAN.index > 9
    log = learn(CLEAN.assign(age=TIMES[form].where(known)))[1]
    assert_same_log(log, learn(CLEAN.assign(age=CLEAN.age.where(known)))[1], 1e-6)


def test_a_date_in_the_year_9999_is_one_wild_value():
    table = CLEAN.assign(age=[datetime.date.max, *DAYS.dt.date[1:]])
    fitted = searching().fit(table)
    assert "age > 2020-02-1" in str(fitted.program_)


def test_groups_of_dates_are_cut_into_fifths():
    table = nester().fit(CLEAN.assign(age=DAYS)).average_effect(by="age")
    assert len(table) == 5
    assert table.n.sum() == len(CLEAN)


def test_thousands_of_levels_need_no_flags():
    table = make_log(9_000)
    shops = np.where(table.index % 3, table.index // 3, -(table.index % 100) - 1)
    fitted = nester().fit(table.assign(region=[f"shop_{shop}" for shop in shops]))
    assert fitted.encode().x.shape[1] == 3 + 1
    assert fitted.effect(NEW.assign(region="shop_-1")).estimate.mean() == pytest.approx(
        1.5, abs=0.5
    )


@pytest.mark.slow
def test_more_columns_than_rows_and_duplicated_columns_fit(make):
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 100)))
    table = CLEAN.head(80).join(noise).assign(age_again=CLEAN.age)
    fitted = make(covariates=[*COVARIATES, "age_again", *noise]).fit(table)
    assert effects(fitted, table).mean() == pytest.approx(1.5, abs=0.6)


def test_encoding_makes_no_float64_copy_of_the_table():
    rng = np.random.default_rng(0)
    table = make_log(50_000).join(pd.DataFrame(rng.normal(size=(50_000, 40))))
    schema = learn(table.head(500), covariates=tuple(range(40)))[0]
    tracemalloc.start()
    encoded = type(schema).learn(table, schema.roles).encode(table).x
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert encoded.dtype == torch.float32
    assert peak < 1.6 * encoded.nbytes


def test_one_wild_covariate_value_changes_little(make, model):
    fitted = make().fit(CLEAN.assign(age=CLEAN.age.mask(CLEAN.index == 0, 10**12)))
    assert (effects(fitted, NEW) - effects(model, NEW)).abs().mean() < 0.2


def test_a_rare_binary_outcome_keeps_probabilities_in_range_and_warns():
    table = CLEAN.assign(sales=CLEAN.index < 8)
    with pytest.warns(cp.CausalWarning, match="'sales' has only . events"):
        fitted = searching().fit(table)
    shown = ["estimate", "lower", "upper"]
    for result in (
        fitted.predict(NEW),
        fitted.predict(NEW.assign(age=1e9)),
        fitted.average_outcome(),
    ):
        assert result[shown].stack().between(0, 1).all()
    assert fitted.effect(NEW)[shown].stack().between(-1, 1).all()


def test_effects_on_the_mean_of_mostly_zero_spend_are_unbiased():
    table, rng = make_log(20_000), np.random.default_rng(0)
    buys = rng.random(len(table)) < 0.005 + 0.01 * table.mailed
    table["sales"] = buys * rng.lognormal(4, 1, len(table))
    assert_matches_the_difference_in_means(table, 0.01 * np.exp(4.5))


def test_effects_on_the_mean_of_a_skewed_heavy_tail_are_unbiased():
    table, rng = make_log(3_000), np.random.default_rng(0)
    table["sales"] = rng.lognormal(0, 1 + 0.5 * table.mailed)  # the medians are equal
    assert_matches_the_difference_in_means(table, np.exp(1.5**2 / 2) - np.exp(0.5))


def assert_matches_the_difference_in_means(table, truth):
    fitted, means = searching().fit(table), table.groupby("mailed").sales.mean()
    average = fitted.average_effect().iloc[0]
    assert abs(average.estimate - truth) < 4 * average.sd
    assert abs(average.estimate - (means[1] - means[0])) < average.sd
    assert abs(fitted.effect(table).estimate.mean() - average.estimate) < 2 * average.sd


def test_few_clusters_get_a_warning():
    with pytest.warns(cp.CausalWarning, match="only 6 clusters of 'shop'"):
        learn(CLEAN.assign(shop=CLEAN.index % 6), cluster="shop")


@pytest.mark.parametrize("far", [1e9, -1e300])
def test_rows_far_outside_the_fitted_range(model, far):
    result = answers(model, NEW.assign(age=far, spend=-far))
    assert effects(model, NEW.assign(age=far, spend=-far)).abs().max() < 10
    assert not result.supported.any()
    assert answers(model, NEW).supported.all()


def test_a_region_without_treated_rows_is_counted_and_described(make):
    table = make_log(1_200)
    table["mailed"] *= table.region != "west"
    with pytest.warns(
        cp.CausalWarning, match=r"of 1,200 rows.*nobody was treated where region == 'west'"
    ):
        fitted = make().fit(table)
    assert any("Overlap is poor" in note for note in fitted.notes_)
    assert answers(fitted, NEW).supported[NEW.region == "west"].mean() < 0.1
    assert answers(fitted, NEW).supported[NEW.region != "west"].all()


def test_fitted_rows_are_never_passed_off_as_held_out(make, model):
    disguised = CLEAN.sample(frac=1, random_state=0, ignore_index=True).convert_dtypes()
    if isinstance(model, cp.CTPM):
        assert_frame_equal(model.evaluate(disguised), model.evaluate())
        assert_frame_equal(model.curves(disguised).table, model.curves().table)
    else:
        assert_frame_equal(model.average_effect(disguised), model.average_effect())
    assert model.score(disguised) == pytest.approx(model.score(None))
    with pytest.raises(ValueError, match="30 of these 150 rows were used in the fit"):
        model.score(pd.concat([NEW, CLEAN.head(30)]))
