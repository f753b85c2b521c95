"""Tables that arrive changed, oddly named, or in another library's types."""

import datetime

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from dask.dataframe import from_pandas
from fixtures.tables import COVARIATES, answers, ctpm, make_log, nester
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal

import causal_ppl as cp

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

LOG, NEW = make_log(), make_log(120, seed=1)


@pytest.mark.parametrize("make", [nester, ctpm])
@pytest.mark.parametrize("change", [{"region": "east"}, {"region": None}, {"member": np.nan}])
def test_what_the_fit_never_saw_is_not_supported(make, change):
    with pytest.warns(cp.CausalWarning, match="supported=False"):
        assert not answers(make().fit(LOG), NEW.assign(**change)).supported.any()


def test_what_the_fit_saw_the_like_of_is_supported():
    seen = LOG.assign(region=LOG.region.mask(LOG.index < 2, "isle"), age=LOG.age[10:])
    assert nester().fit(seen).effect(NEW.assign(region="east", age=np.nan)).supported.all()


@pytest.mark.parametrize(("low", "groups"), [(0, 2), (-1, 3)])
def test_a_value_that_most_rows_have_is_a_group_of_its_own(low, groups):
    past = LOG.spend * np.select([LOG.index < 30, LOG.index < 60], [1, low], 0)
    table = nester().fit(LOG.assign(past=past)).average_effect(by="past")
    assert len(table) == groups
    assert table.n[1, "0"] == (past == 0).sum()


@pytest.mark.slow
def test_columns_named_by_numbers_print_as_names_and_work_everywhere(tmp_path):
    names = ["mailed", *COVARIATES, "sales", "discount"]
    table = LOG[names].set_axis(range(len(names)), axis=1)
    roles = {"treatment": 0, "covariates": [1, 2, 3, 4]}
    model, policy = nester(**roles, outcome=5).fit(table), ctpm(5, **roles, dose=6).fit(table)
    assert "* (`1` - " in str(model.program_.effect) and "if `0`: " in str(model.program_)
    for fitted in (model, policy):
        for by in (1, 3, None):
            assert cp.plot.effects(fitted, Figure().subplots(), by=by).lines
        fitted.save(tmp_path / "model")
        assert fitted.report().findings == cp.load(tmp_path / "model").report().findings
    assert model.average_effect(by=1).index.names == [0, 1]


def test_an_index_level_used_as_a_column_gets_its_remedy():
    with pytest.raises(ValueError, match=r"'age' is not in the data.*reset_index"):
        nester().fit(LOG.set_index(["age", "offer"]))


@pytest.mark.slow
@pytest.mark.parametrize("convert", [pyarrow.table, polars.DataFrame])
def test_large_ids_with_nulls_stay_apart_and_unused_columns_are_not_read(convert):
    offers = [
        2**60 + offer if mailed else None
        for offer, mailed in zip(LOG.offer, LOG.mailed, strict=True)
    ]
    columns = LOG.to_dict("list") | {"offer": offers, "tags": [["a", "b"]] * len(LOG)}
    policy = ctpm(candidate="offer").fit(convert(columns))
    assert set(policy.overlap().loc["offer"].index) == {2**60 + 11, 2**60 + 12, 2**60 + 13}
    assert set(policy.recommend(convert(columns)).candidate) <= set(offers)
    assert len(nester().fit(convert(columns)).average_effect(by="discount")) == 3


@pytest.mark.slow
@pytest.mark.parametrize("offer", [None, LOG.offer, LOG.offer.map("offer {}".format)])
def test_a_lazy_plan_can_be_written_to_parquet(offer, tmp_path):
    policy = ctpm(candidate=None if offer is None else "offer").fit(LOG.assign(offer=offer))
    for name, share in (("all", None), ("some", 0.3)):
        policy.recommend(from_pandas(NEW, 2), share=share).to_parquet(tmp_path / name)
        found, expected = pd.read_parquet(tmp_path / name), policy.recommend(NEW, share=share)
        assert_frame_equal(found, expected, check_dtype=False, check_names=False, atol=1e-5)


def test_editing_the_table_after_a_fit_changes_no_group():
    table = LOG.copy()
    model = nester().fit(table)
    table.loc[:, "region"] = "north"
    assert len(model.average_effect(by="region")) == 3


def test_dates_in_the_year_9999_can_be_grouped_and_printed():
    ends = [
        datetime.date.max if age > 45 else datetime.date(2020, 1, age % 28 + 1) for age in LOG.age
    ]
    model = nester(program=None).fit(LOG.assign(age=ends))
    table = model.average_effect(by="age")
    assert table.estimate.iloc[-1] == pytest.approx(2, abs=0.4)
    assert "9999-12-31" in table.index[-1][1] and "age" in str(model.program_)
