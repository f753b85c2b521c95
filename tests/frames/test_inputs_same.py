"""Tables that must give the clean table's result. Equal logs give equal fits."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
import torch
from fixtures.tables import (
    COVARIATES,
    OFFERS,
    SMALL_GRAMMAR,
    answers,
    assert_same_log,
    ctpm,
    learn,
    make_catalogue,
    make_log,
    nester,
)
from pandas.testing import assert_frame_equal

import causal_ppl as cp

CLEAN, NEW = make_log(), make_log(120, seed=1)
NUMBERS = ["age", "spend", "member", "mailed", "offer", "discount", "sales"]
ROLES = {"dose": "discount", "candidate": "offer", "candidate_features": ("price",)}
AWKWARD_NAMES = {"age": "âge (années)", "spend": 0, "region": 'the "zone"', "sales": "$ spent"}


def with_empty_rows(table):
    return table.reindex([-1, *table.index[:50], -2, *table.index[50:], -3])


def arrow_typed(table):
    return pyarrow.table(table).to_pandas(types_mapper=pd.ArrowDtype)


FORMS = {
    "reordered": lambda t: t[t.columns[::-1]],
    "extra columns": lambda t: t.assign(id=t.index.map("row {}".format), tags=[[1]] * len(t)),
    "repeated extra columns": lambda t: t.join(pd.DataFrame(0, t.index, ["note", "note"])),
    "shuffled index": lambda t: t.set_axis(np.random.default_rng(0).permutation(len(t))),
    "duplicated index": lambda t: t.set_axis([7] * len(t)),
    "string index": lambda t: t.set_axis(t.index.map("c{}".format)),
    "multi-level index": lambda t: t.set_index([t.region.rename("zone"), t.index % 9]),
    "float32": lambda t: t.astype(dict.fromkeys(NUMBERS, "float32")),
    "int8": lambda t: t.astype(dict.fromkeys(["age", "member", "mailed", "offer"], "int8")),
    "bool": lambda t: t.astype({"member": bool, "mailed": bool}),
    "nullable": lambda t: t.astype({"member": "boolean", "mailed": "boolean"}).convert_dtypes(),
    "arrow dtypes": arrow_typed,
    "arrow dictionary": lambda t: arrow_typed(t.astype({"region": "category"})),
    "sparse": lambda t: t.astype({"spend": pd.SparseDtype(float, 0.0)}),
    "category": lambda t: t.astype(dict.fromkeys(["region", "mailed", "offer"], "category")),
    "category in another order": lambda t: t.astype(
        {"region": pd.CategoricalDtype(["west", "unused", "south", "north"])}
    ),
    "codes as text": lambda t: t.astype({"region": "string", "mailed": str, "offer": str}),
    "codes as text and as numbers": lambda t: t.assign(
        mailed=[str(arm) if row < 2 else arm for row, arm in enumerate(t.mailed)]
    ),
    "objects": lambda t: t.astype(object),
    "decimals": lambda t: t.assign(**{c: t[c].map(lambda v: Decimal(str(v))) for c in NUMBERS}),
    "padded levels": lambda t: t.assign(region=t.region.where(t.age > 40, t.region + " ")),
    "no action on control rows": lambda t: t.assign(
        offer=t.offer.where(t.mailed == 1), discount=t.discount.where(t.mailed == 1, "-")
    ),
    "polars": polars.from_pandas,
    "polars categories": lambda t: polars.from_pandas(t).cast({"region": polars.Categorical}),
    "arrow table": pyarrow.table,
}


@pytest.fixture(scope="module", params=[nester, ctpm])
def make(request):
    return request.param


@pytest.fixture(scope="module")
def model(make):
    return make().fit(CLEAN)


def summary(model, data=None):
    return model.average_effect(data) if isinstance(model, cp.NESTER) else model.evaluate(data)


def assert_same_values(table, expected, **tolerance):
    assert_frame_equal(table.reset_index(drop=True), expected.reset_index(drop=True), **tolerance)


@pytest.mark.parametrize("form", [*FORMS.values(), with_empty_rows], ids=[*FORMS, "empty rows"])
def test_each_form_gives_the_clean_log(form):
    expected = learn(CLEAN, make_catalogue(), **ROLES)[1]
    assert_same_log(learn(form(CLEAN), make_catalogue(), **ROLES)[1], expected)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gets_the_clean_answers_on_its_own_index(model, form):
    table = FORMS[form](NEW)
    result = answers(model, table)
    assert_same_values(result, answers(model, NEW))
    assert result.index.equals(table.index if isinstance(table, pd.DataFrame) else NEW.index)
    assert_frame_equal(summary(model, table), summary(model, NEW))


def test_an_untidy_table_gives_the_clean_fit_and_is_left_unchanged(make, model):
    def untidy(table):
        table = table.assign(flat=1, blank=np.nan).convert_dtypes().rename(columns=AWKWARD_NAMES)
        return table.iloc[:, ::-1]

    table = with_empty_rows(untidy(CLEAN)).set_axis(["same"] * (len(CLEAN) + 3))
    before, names = table.copy(), [AWKWARD_NAMES.get(name, name) for name in COVARIATES]
    fitted = make(covariates=[*names, "flat", "blank"], outcome="$ spent").fit(table)
    result = answers(fitted, untidy(NEW)).rename(columns={"effect_$ spent": "effect_sales"})
    assert_frame_equal(result, answers(model, NEW))
    assert_same_values(summary(fitted), summary(model))
    assert_frame_equal(table, before)
    assert fitted.n_rows_ == len(CLEAN)
    assert "3 wholly empty rows" in fitted.notes_[0]
    assert "'flat', 'blank'" in fitted.notes_[1]


def test_diagnostics_read_an_untidy_table_as_the_clean_one(model):
    table = with_empty_rows(FORMS["decimals"](FORMS["category in another order"](NEW)))
    for method in (model.overlap, model.balance, model.heterogeneity, model.sensitivity):
        assert repr(method(FORMS["duplicated index"](table))) == repr(method(NEW))


def test_the_order_of_the_rows_does_not_matter(make, model):
    fitted = make().fit(CLEAN.sample(frac=1, random_state=0))
    assert_frame_equal(answers(fitted, NEW), answers(model, NEW), atol=1e-4)
    assert_frame_equal(summary(fitted), summary(model), atol=1e-4)


@pytest.mark.slow
def test_every_method_of_a_policy_carries_the_callers_index():
    policy = ctpm(**OFFERS).fit(
        CLEAN, candidates=polars.from_pandas(make_catalogue().reset_index())
    )
    table = FORMS["multi-level index"](FORMS["nullable"](NEW))
    assert_same_values(policy.dose_response(table), policy.dose_response(NEW))
    assert policy.dose_response(table).index.names == ["zone", None, "dose", "outcome"]
    assert_frame_equal(
        policy.embed(table).subjects, policy.embed(NEW).subjects.set_axis(table.index)
    )
    plan = policy.recommend(table, share=0.5)
    assert set(plan.candidate) <= {11, 12, 13}
    values = policy.evaluate(table, share=0.5, compare={"mine": plan}).estimate
    assert values["mine", "objective"] == pytest.approx(values["learned", "objective"])
    assert_frame_equal(policy.curves(table).table, policy.curves(NEW).table)


def test_predictions_and_groups_follow_the_callers_index():
    model, table = nester().fit(CLEAN), FORMS["string index"](FORMS["padded levels"](NEW))
    assert_frame_equal(model.predict(table), model.predict(NEW).set_axis(table.index))
    expected = model.average_effect(NEW, by="region")
    assert_frame_equal(model.average_effect(table, by="region"), expected)
    assert_frame_equal(model.average_effect(table, by=table.region[::-1]), expected)


@pytest.mark.parametrize("labels", [("holdout", "email"), (False, True), (1, 2), (2, 1)])
def test_arms_keep_their_labels(labels):
    table = CLEAN.assign(mailed=CLEAN.mailed.map(dict(enumerate(labels))))
    fitted = nester(control=labels[0]).fit(table)
    assert_frame_equal(fitted.effect(NEW, labels[1], labels[0]), nester().fit(CLEAN).effect(NEW))
    assert repr(fitted.average_outcome().index.tolist()) == repr(list(labels))
    assert repr(fitted.average_effect().index.tolist()) == repr([labels[1]])


def test_a_policy_recommends_arms_by_their_labels():
    arms = CLEAN.offer.map({11: "email", 12: "call", 13: "call"}).where(CLEAN.mailed == 1, "none")
    policy = ctpm(control="none").fit(CLEAN.assign(mailed=arms))
    assert set(policy.recommend(NEW).candidate) <= {"email", "call"}
    assert set(policy.recommend(NEW, candidates={"call"}).candidate) == {"call"}


@pytest.mark.parametrize(("factor", "shift"), [(1e6, 0), (1e-6, 0), (1, 1e9), (1e200, 0)])
def test_a_covariates_units_do_not_change_its_encoding(factor, shift):
    table = CLEAN.assign(spend=CLEAN.spend * factor + shift, member=CLEAN.member * factor + shift)
    assert_same_log(learn(table)[1], learn(CLEAN)[1], 1e-6)


@pytest.mark.parametrize(("factor", "shift"), [(1e6, 0), (1e-6, 0), (1, 1e9)])
def test_effects_scale_with_the_outcome(factor, shift):
    table, shown = CLEAN.assign(sales=CLEAN.sales * factor + shift), ["estimate", "sd"]
    fitted, clean = (nester(family="normal", grammar=SMALL_GRAMMAR).fit(t) for t in (table, CLEAN))
    expected = clean.effect(NEW)[shown]
    # The shift rounds the outcome's mean, which can send a runner-up to another local optimum.
    tolerance = {"atol": 0.25 * expected.sd.median()} if shift else {"rtol": 1e-4}
    assert_frame_equal(fitted.effect(NEW)[shown] / factor, expected, **tolerance)
    assert_frame_equal(summary(fitted)[shown] / factor, summary(clean)[shown], rtol=1e-4)


@pytest.mark.slow
def test_a_policy_is_the_same_in_other_units():
    expected = ctpm().fit(CLEAN).recommend(NEW)
    for factor, shift in [(1e6, 0), (1e-6, 0), (1, 1e9)]:
        policy = ctpm(maximize=cp.Effect("sales") - cp.Cost(1.5 * factor))
        plan = policy.fit(CLEAN.assign(sales=CLEAN.sales * factor + shift)).recommend(NEW)
        assert plan.treat.equals(expected.treat)
        np.testing.assert_allclose(plan.effect_sales / factor, expected.effect_sales, rtol=1e-3)


def test_a_row_gets_the_same_answer_alone_as_in_a_batch(model):
    alone = pd.concat(answers(model, NEW.iloc[[row]]) for row in range(6))
    assert_frame_equal(alone, answers(model, NEW).head(6), atol=1e-5)


def test_no_rows_get_an_empty_answer(model):
    assert_frame_equal(answers(model, NEW.head(0)), answers(model, NEW).head(0))


def test_rows_of_weight_zero_count_as_removed_and_weights_have_no_units():
    weighted = CLEAN.assign(w=np.random.default_rng(0).integers(1, 5, len(CLEAN)))
    ignored = NEW.assign(w=0, sales=np.nan, region="elsewhere", mailed=5)
    table = pd.concat([ignored, weighted.assign(w=10 * weighted.w)])
    log = learn(table, weights="w")[1]
    assert_same_log(log, learn(weighted, weights="w")[1], 1e-12)
    torch.testing.assert_close(log.weight / log.weight[0], torch.tensor(weighted.w / weighted.w[0]))
    fitted = nester(weights="w").fit(table)
    assert_frame_equal(summary(fitted), summary(nester(weights="w").fit(weighted)))
    assert "120 rows of weight 0" in fitted.notes_[0]


CATALOGUES = {
    "reversed": lambda c: c[::-1],
    "ids in a column": lambda c: c.reset_index(),
    "ids as text": lambda c: c.set_axis(c.index.astype(str)),
    "empty rows": lambda c: c.reset_index().reindex([0, 9, 1, 2, 8]),
    "arrow table": lambda c: pyarrow.table(c.reset_index()),
}


@pytest.mark.parametrize("form", CATALOGUES)
def test_each_form_of_a_catalogue_gives_the_clean_log(form):
    expected = learn(CLEAN, make_catalogue(), **ROLES)[1]
    assert_same_log(learn(CLEAN, CATALOGUES[form](make_catalogue()), **ROLES)[1], expected)
