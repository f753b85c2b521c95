"""Reports and notebook cards, for each kind of log, before and after saving."""

import functools
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from fixtures.campaign import subjects
from fixtures.tables import SMALL_GRAMMAR, ctpm, make_log, nester

import causal_ppl as cp
from causal_ppl.inference.search import rule_sampler

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

MARKUP = "<script>alert('$x^$')</script>"


class Page(HTMLParser):
    def __init__(self, html: str) -> None:
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def log(n: int = 600) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(size=n), "same": 1.0})
    data["t"], data["price"] = rng.integers(2, size=n), rng.uniform(1, 9, n)
    data["arm"] = np.where(data.t == 1, rng.choice(["call", MARKUP], n), "none")
    data["y"] = data.b + data.t * 2 * (data.a > 0) + 0.2 * data.price + rng.normal(0, 0.5, n)
    data["spent"] = data.t + rng.normal(0, 0.1, n)
    data["w"], data["shop"] = rng.uniform(1, 2, n), rng.integers(60, size=n)
    return data.assign(**{MARKUP: data.a}).set_axis([f"patient-{i}" for i in range(n)])


ARMS = {"treatment": "arm", "control": "none"}
KINDS = {
    "two arms": {"treatment": "t", "outcome": "y", "covariates": [MARKUP, "b", "same"]},
    "arms, weights, clusters": {**ARMS, "outcome": "y", "weights": "w", "cluster": "shop"},
    "dose": {"treatment": "price", "outcome": "y"},
    "policy": {"treatment": "t", "maximize": cp.Effect("y") - cp.Cost(1.0), "propensity": 0.5},
    "ratio over arms": {**ARMS, "minimize": cp.Effect("spent") / cp.Effect("y"), "weights": "w"},
    "no untreated arm": {"dose": "price", "maximize": cp.Effect("y")},
    "candidates": {"treatment": "t", "candidate": "arm", "maximize": cp.Effect("y")},
}


@functools.cache
def fitted(kind: str):
    settings = {"covariates": ["a", "b"], "progress": False} | KINDS[kind]
    model = cp.NESTER(**settings) if "outcome" in settings else cp.CTPM(**settings, restarts=1)
    return model.fit(log())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_loaded_model_gives_the_same_self_contained_page(kind, tmp_path):
    model = fitted(kind)
    model.save(tmp_path / "model.cppl")
    cp.load(tmp_path / "model.cppl").report().save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.text == Page(model.report().html).text
    assert len(page.addresses) >= 4 and all(a.startswith("data:image") for a in page.addresses)
    assert "script" not in page.tags and "patient-" not in page.text
    assert not re.search(r"\bnan\b|Not tested|Not computed", page.text)


def test_it_opens_with_the_effect_and_says_that_it_varies():
    model = fitted("two arms")
    report, row = model.report(prob=0.9), model.average_effect(prob=0.9).iloc[0]
    assert report.findings[0] == (
        f"Setting t to 1 instead of 0 raises y by {row.estimate:.3g} on average (90% interval "
        f"{row.lower:.3g} to {row.upper:.3g})."
    )
    assert report.findings[1].startswith("The effect varies")
    assert list(report.threats) == list(model.notes_)


@pytest.mark.slow
def test_it_says_whether_a_policy_beats_simple_ones():
    policy = fitted("policy")
    assert "It beats the same actions dealt out at random" in repr(policy.report())
    assert "share of 0.1" in policy.report(share=0.1).title
    placebo = log(900).assign(t=np.random.default_rng(1).integers(2, size=900))
    assert "beats the same actions" not in repr(policy.report(placebo))


def test_a_policys_report_values_groups():
    by = [log().a.gt(0).rename("high"), log().b.gt(0)]
    policy = fitted("policy")
    section = {own.title: own for own in policy.report(by=by).sections}["Value by high and b"]
    values = policy.evaluate(by=by).loc["learned", "objective"].estimate
    assert section.table.estimate.equals(values) and values[True].min() > values[False].max()


@pytest.mark.slow
def test_a_budget_on_an_arm_gets_advice_that_works():
    policy = fitted("ratio over arms")
    with pytest.raises(ValueError, match=re.escape("capacity={'call': rows}")):
        policy.recommend(log(), share=0.5, budget={"call": 5})
    plan = policy.recommend(log(), share=0.5, capacity={"call": 5})
    assert (plan.treat & (plan.candidate == "call")).sum() <= 5


def test_a_plan_that_treats_nobody_is_reported_as_such():
    report = fitted("policy").report(budget={"cost": 0})
    assert "treats nobody" in report.findings[0]
    assert "no effect to bound" in report.html


@pytest.mark.parametrize("kind", ["policy", "ratio over arms", "no untreated arm"])
def test_a_policys_sensitivity_is_that_of_its_evaluated_objective(kind):
    policy, share = fitted(kind), 0.3 if kind == "ratio over arms" else None
    value = policy.evaluate(share=share).loc["learned", "objective"]
    rows = policy.sensitivity(share=share).loc["learned"]
    assert [rows.lower["none"], rows.upper["none"]] == pytest.approx([value.lower, value.upper])
    assert rows.bound_lower["given"] < value.estimate < rows.bound_upper["given"]


def test_overlap_lists_each_part_of_a_policys_action():
    counts = fitted("candidates").overlap().n
    assert counts["arm"].to_dict() == log().arm.value_counts().drop("none").to_dict()
    assert counts["t"].sum() == 600


def test_names_stay_text_in_notebooks():
    model = fitted("two arms")
    for shown in (model, model.report(), model.program_):
        page = Page(shown._repr_html_())
        assert MARKUP in page.text and "script" not in page.tags


def test_a_card_says_what_was_chosen_and_left_out():
    model = fitted("two arms")
    text = Page(model._repr_mimebundle_()["text/html"]).text
    assert "normal family" in text and "discrete" in text and model.notes_[0] in text
    assert "the logged policy" in fitted("no untreated arm")._repr_html_()
    assert "not fitted" in cp.NESTER(**KINDS["two arms"])._repr_html_()


def test_a_table_too_small_for_a_test_still_saves_and_reports(tmp_path):
    model = cp.NESTER(treatment="t", outcome="y", covariates=["a"]).fit(log(40))
    assert "needs 100 rows" in model.report().html
    model.save(tmp_path / "model.cppl")
    loaded = cp.load(tmp_path / "model.cppl")
    assert "Not tested" in loaded.report().html
    with pytest.raises(ValueError, match="Pass `data=`"):
        loaded.sensitivity(benchmark=["a"])


@pytest.mark.slow
@pytest.mark.parametrize("make", [nester, ctpm])
def test_every_warning_at_fit_reaches_the_notes_and_the_report(make):
    table = make_log(600).assign(
        shop=lambda t: t.index % 8, sales=lambda t: (t.index % 50 == 0) * 1
    )
    table["mailed"] *= table.region != "west"
    with pytest.warns(cp.CausalWarning) as caught:
        model = make(cluster="shop").fit(table)
    assert len(caught) >= 3
    assert {str(w.message) for w in caught} <= set(model.notes_) <= set(model.report().threats)


def test_a_cap_on_rules_that_binds_is_noted(monkeypatch):
    monkeypatch.setattr(rule_sampler, "MAX_RULES", 1)
    data = log().assign(y=lambda t: t.y + 3 * (t.b > 1) * (t.a < 0))
    model = cp.NESTER(**KINDS["two arms"], grammar=SMALL_GRAMMAR, progress=False).fit(data)
    assert any("cap of 1 rules" in note for note in model.notes_)


@pytest.mark.parametrize("slope", [0, 1.7, 1.8, 1.9, 2, 2.2, 5])
def test_a_report_does_not_call_overlap_both_poor_and_sound(slope):
    table = make_log(1500).assign(spend=np.random.default_rng(2).normal(size=1500))
    table["mailed"] = (np.random.default_rng(1).logistic(size=1500) < slope * table.spend) * 1
    text = repr(nester().fit(table).report())
    assert ("Overlap is poor" in text) != ("Similar subjects got every action" in text)
    assert " 0% of" not in text


def test_a_small_share_is_never_rounded_to_none():
    assert (
        "treats under 1% of"
        in fitted("policy")
        .report(log(900).assign(b=np.linspace(-1, 1, 900)), share=0.003)
        .findings[0]
    )


def test_a_policys_report_opens_with_who_gets_what_and_says_whose_figures_they_are(channels):
    report = channels.report(capacity={"visit": 500})
    assert report.findings[0].startswith("The final policy treats")
    assert "visit for 20%" in report.findings[0]
    assert report.findings[1].startswith("Where ")
    totals = next(line for line in report.findings if line.startswith("Over all 2,500 subjects"))
    assert "the total gain is" in totals
    assert "the spend on cost is" in totals
    assert any("training split" in line for line in report.findings)
    assert "training split" not in channels.report(subjects(600, seed=5, logged=True)).html
