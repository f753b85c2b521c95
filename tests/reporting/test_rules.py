"""Decision trees: their search, their limits, their value and their SQL."""

import sqlite3
from contextlib import closing
from itertools import product

import duckdb
import numpy as np
import pandas as pd
import pytest
from fixtures.campaign import ARMS, NEW, effect, subjects
from pandas.testing import assert_frame_equal

from causal_ppl.frames.bins import learn_bins
from causal_ppl.inference.policy.trees import distillation, nodes
from causal_ppl.inference.policy.trees.search import TreeSearch
from causal_ppl.reporting.decision_rules import DecisionRules

LATER = subjects(3_000, seed=4, logged=True)


def searched(frame, reward, leaves):
    bins = learn_bins(frame)
    codes = np.stack([own.codes(frame[own.source]) for own in bins])
    search = TreeSearch(bins, codes, reward[..., None].astype(np.float32), leaves)
    return search, search.best(np.zeros(0), np.zeros(0))[0]


@pytest.mark.parametrize("seed", range(3))
def test_four_leaves_come_near_an_exhaustive_search_of_depth_two(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(150, 3))
    reward = (
        1
        + rng.normal(0, 0.3, (150, 4))
        + np.sign(x[:, :1] * (x[:, 1:2] - 0.4)) * rng.normal(size=4)
    )
    reward += np.tanh(x) @ rng.normal(0, 0.5, (3, 4))
    tests = np.concatenate([column <= column[:, None] for column in x.T])

    def best_split(rows):
        left = tests[:, rows] @ reward[rows]
        return (left.max(1) + (reward[rows].sum(0) - left).max(1)).max()

    best = max(best_split(test) + best_split(~test) for test in tests)
    search, tree = searched(pd.DataFrame(x), reward, 4)
    assert nodes.leaf_count(tree) <= 4
    assert search.totals(tree)[0] > 0.99 * best


def test_rules_keep_most_of_the_value_and_their_intervals_hold_it(channels):
    rules = channels.rules(LATER, prob=0.999)
    plan = rules.recommend(LATER)
    gain = (effect(LATER, plan.candidate) - plan.candidate.map(ARMS)).fillna(0)
    value = rules.value.xs("objective", level="quantity")
    assert value.lower["rules"] < gain.mean() < value.upper["rules"]
    assert value.estimate["rules"] > 0.95 * value.estimate["learned"]
    assert rules.table.rows.sum() == len(LATER)
    for leaf in rules.table.itertuples():
        rows = LATER.query(leaf.rule).index
        assert len(rows) == leaf.rows
        assert set(plan.candidate[rows]) == {leaf.candidate}
        assert leaf.lower < gain[rows].mean() < leaf.upper
    assert "final policy" in str(rules)
    assert "training split" in str(channels.rules(max_leaves=2))


def test_outcomes_play_no_part_in_choosing_the_tree(channels):
    rules = [channels.rules(table, 4, share=0.3) for table in (LATER, LATER.assign(y=-LATER.y))]
    assert_frame_equal(*(own.table.loc[:, :"predicted"] for own in rules))


@pytest.mark.parametrize("most_rows", [30_000, 300])
def test_rules_keep_a_share_and_a_budget_on_all_rows(channels, most_rows, monkeypatch):
    monkeypatch.setattr(distillation, "MOST_ROWS", most_rows)
    for limits in (
        {"share": 0.2},
        {"budget": {"cost": 300}},
        {"share": 0.15, "budget": {"cost": 300}},
    ):
        plan = channels.rules(NEW, **limits).recommend(NEW).query("treat")
        assert len(plan) <= limits.get("share", 1) * len(NEW)
        assert plan.candidate.map(ARMS).sum() <= limits.get("budget", {}).get("cost", np.inf) + 1e-6
        gain = effect(NEW.loc[plan.index], plan.candidate) - plan.candidate.map(ARMS)
        assert gain.sum() > 0.85 * channels.recommend(NEW, **limits).query("treat").score.sum()


def awkward(rows, seed):
    rng = np.random.default_rng(seed)
    moments = pd.Timestamp("2021-03-20") + pd.to_timedelta(rng.integers(24 * 20, size=rows), "h")
    table = pd.DataFrame(
        {
            'say "x"; --': rng.integers(10, size=rows).astype("float32") / 10,
            "select": rng.choice(["it's", " north ", "", "ünï", "%", "1"], rows),
            7: pd.array(rng.integers(5, size=rows), "Int64"),
            "leaf": pd.array(rng.random(rows) < 0.5, "boolean"),
            "code": pd.Categorical(rng.choice([1, 2, 30], rows)),
            "when": moments,
            "day": pd.Series(moments).dt.date,
            "zoned": moments.tz_localize("UTC").tz_convert("Europe/Paris"),
            "hour": pd.Timestamp("2021-03-20") + pd.to_timedelta(rng.integers(9e4, size=rows), "s"),
        }
    )
    return table.mask(rng.random(table.shape) < 0.1)


@pytest.mark.parametrize(("name", "has_blanks"), [*product(awkward(1, 0).columns, [True, False])])
def test_sql_gives_the_same_decisions(name, has_blanks):
    old, new = awkward(300, 0)[[name]], awkward(300, 1).assign(id=range(300))
    old = old if has_blanks else old.dropna()
    new.loc[0, "select"] = "never seen"
    kinds = pd.factorize(
        old[name].rank() // 50 if name in ("when", "zoned", "hour", "day") else old[name]
    )[0]
    search, tree = searched(old, np.eye(3)[kinds % 3], 6)
    action = [own for own, _ in nodes.leaves(tree, search.codes, search.rows)]
    actions = pd.DataFrame(
        {"treat": [False, True, True], "candidate": [None, "o'k", "b"], "dose": [None, 0.1, 1 / 3]}
    )
    rules = DecisionRules(actions, None, "", search.bins, tree, actions.iloc[action])
    expected, query = rules.recommend(new), rules.to_sql('my "table"', keep=["id"])
    assert expected.candidate.nunique(dropna=False) > 1
    new = new.rename(columns=str)
    with closing(sqlite3.connect(":memory:")) as lite, duckdb.connect() as duck:
        new.to_sql('my "table"', lite)
        duck.register('my "table"', new)
        for found in (pd.read_sql(query, lite), duck.sql(query).df()):
            found = found.astype({"treat": bool}).set_index("id").rename_axis(None)
            assert_frame_equal(found, expected, check_dtype=False, check_exact=True)
