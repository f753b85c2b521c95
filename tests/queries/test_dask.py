"""Lazy scoring over partitions, and parallel work on processes and on a cluster."""

import warnings

import joblib
import numpy as np
import pytest
from fixtures.own_parts import Wave
from fixtures.tables import OFFERS, SMALL_GRAMMAR, ctpm, make_catalogue, make_log, nester
from pandas.testing import assert_frame_equal

import causal_ppl as cp
from causal_ppl.inference.fitting import nuts
from causal_ppl.inference.policy.allocation import allocator

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")
distributed = pytest.importorskip("distributed")

LOG = make_log(300)
# Sorted, so that the subjects worth treating all sit in the last partitions.
NEW = make_log(400, seed=1).sort_values("age", ignore_index=True)
LIMITS = [{}, {"share": 0.2}, {"budget": {"cost": 90}}, {"share": 0.1, "budget": {"cost": 90}}]


@pytest.fixture(scope="module")
def model():
    return nester(grammar=SMALL_GRAMMAR).fit(LOG)


@pytest.fixture(scope="module")
def policy():
    return ctpm(**OFFERS).fit(LOG, candidates=make_catalogue())


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def uneven(table):
    """Partitions of very different sizes, one of them empty."""
    cuts = [0, 1, 1, len(table) // 8, len(table) - 30, len(table)]
    return dd.from_map(lambda k: table.iloc[cuts[k] : cuts[k + 1]], range(5), meta=table.head(0))


def test_nothing_is_computed_until_asked(model, policy):
    def unread(_):
        raise RuntimeError("A partition was read.")

    lazy = dd.from_map(unread, range(3), meta=NEW.head(0))
    plans = [policy.recommend(lazy, **limits) for limits in LIMITS]
    for result in (model.effect(lazy), model.predict(lazy), *plans):
        assert isinstance(result, dd.DataFrame)
        with pytest.raises(RuntimeError, match="was read"):
            result.compute()


def test_errors_about_columns_and_arguments_come_at_once(model, policy):
    lazy = dd.from_pandas(NEW, 2)
    for method in (model.effect, model.predict, policy.recommend, nester().fit, policy.evaluate):
        with pytest.raises(ValueError, match="'age' is not in the data"):
            method(lazy.drop(columns="age"))
    with pytest.raises(ValueError, match="unknown arm"):
        model.effect(lazy, treatment=5)
    with pytest.raises(TypeError, match="compute it"):
        model.balance(lazy)


def test_effects_and_predictions_match_pandas(model):
    assert_frame_equal(model.effect(uneven(NEW), prob=0.5).compute(), model.effect(NEW, prob=0.5))
    assert_frame_equal(model.predict(uneven(NEW)).compute(), model.predict(NEW))
    assert_frame_equal(model.predict(uneven(NEW), 0).compute(), model.predict(NEW, 0))


@pytest.mark.parametrize("limits", LIMITS)
def test_limits_apply_over_all_partitions(policy, limits):
    table = NEW.assign(spend=NEW.spend.mask(NEW.index == 7, 1e9))
    expected = policy.recommend(table, **limits)
    assert expected.treat.any()
    for lazy in (uneven(table), dd.from_pandas(table, 1), dd.from_pandas(table, 3)):
        result = policy.recommend(lazy, **limits)
        assert result.divisions == lazy.divisions
        assert result.dtypes.equals(expected.dtypes)
        assert_frame_equal(result.compute(), expected, atol=1e-5)


def test_a_budget_is_met_when_prices_come_from_a_sample(policy, monkeypatch):
    monkeypatch.setattr(allocator, "SAMPLE_CELLS", 4_000)
    table = make_log(6_000, seed=2).sort_values("age", ignore_index=True)
    plans = [policy.recommend(data, budget={"cost": 1_500}) for data in (table, uneven(table))]
    whole, parted = (plan[plan.treat] for plan in (plans[0], plans[1].compute()))
    assert 1_490 < parted.effect_cost.sum() <= 1_500
    assert parted.score.sum() > 0.99 * whole.score.sum()


def test_a_subject_gets_one_pair_over_all_partitions():
    pairs = ctpm(covariates=["age"], pair_features=["spend"], subject="person")
    pairs.fit(LOG.assign(person=LOG.index))
    table = NEW.assign(person=np.arange(len(NEW)) % 50)
    plan = pairs.recommend(uneven(table)).compute()
    assert table.person[plan.treat].value_counts().max() == 1
    assert_frame_equal(plan, pairs.recommend(table), atol=1e-5)


@pytest.mark.slow
def test_a_loaded_model_scores_files_on_a_cluster(client, model, policy, tmp_path):
    table = NEW.set_axis(NEW.index.map("c{:03}".format))
    dd.from_pandas(table, 3).to_parquet(tmp_path / "subjects")
    policy.save(tmp_path / "policy")
    lazy, limits = dd.read_parquet(tmp_path / "subjects"), LIMITS[-1]
    results = model.effect(lazy), cp.load(tmp_path / "policy").recommend(lazy, **limits)
    effects, plan = dask.compute(*results, scheduler=client)
    assert_frame_equal(effects, model.effect(table), check_index_type=False)
    assert_frame_equal(plan, policy.recommend(table, **limits), check_index_type=False, atol=1e-5)


def shorten_chains(patch=setattr):
    patch(nuts, "WARMUP", 10)
    patch(nuts, "DRAWS", 10)


def parallel_results(n_jobs):
    """Folds, with a user's primitive, and chains."""
    grammar = SMALL_GRAMMAR.adding(Wave(columns=["spend"]))
    folds = nester(grammar=grammar, n_jobs=n_jobs).fit(LOG).average_effect()
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        shorten_chains(patch.setattr)
        chains = nester(covariates=["age"], inference="nuts", n_jobs=n_jobs).fit(LOG)
    return folds, chains.effect(NEW)


@pytest.fixture(scope="module")
def serial_results():
    return parallel_results(1)


@pytest.mark.slow
def test_two_processes_give_the_same_answer(serial_results):
    with joblib.parallel_config(backend="loky", initializer=shorten_chains):
        results = parallel_results(2)
    for result, expected in zip(results, serial_results, strict=True):
        assert_frame_equal(result, expected, rtol=1e-6)


@pytest.mark.slow
def test_folds_and_chains_run_on_a_cluster_and_give_the_same_answer(client, serial_results):
    client.run(shorten_chains)
    with (
        client.as_current(),
        distributed.get_task_stream(client) as stream,
        joblib.parallel_config(backend="dask"),
    ):
        results = parallel_results(None)
    assert sum("_run" in str(task["key"]) for task in stream.data) >= nuts.CHAINS + 2  # and refits
    for result, expected in zip(results, serial_results, strict=True):
        assert_frame_equal(result, expected, rtol=1e-6)
