"""No call mixes devices. A pretend GPU shows that without a real one."""

from contextlib import nullcontext

import pytest
import torch
from fixtures.pretend_gpu import pretend_gpu
from fixtures.tables import OFFERS, answers, ctpm, make_catalogue, make_log, nester
from pandas.testing import assert_frame_equal

import causal_ppl as cp
from causal_ppl.inference.fitting import nuts, tower_training
from causal_ppl.inference.policy import outcome_models

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

LOG, NEW = make_log(), make_log(120, seed=1)
for table in (LOG, NEW):
    table["shop"] = table.index % 30


def test_the_pretend_gpu_refuses_what_a_real_one_does():
    with pretend_gpu():
        there, here = torch.ones(3).to("cuda"), torch.ones(3)
        assert (there * here.sum()).cpu().numpy().tolist() == [3, 3, 3]
        for mistake in (lambda: there[:2] + here[:2], lambda: here[there > 0], there.numpy):
            with pytest.raises((RuntimeError, TypeError)):
                mistake()


def ask_everything(model, folder):
    found = [model.overlap(), model.balance(NEW), model.heterogeneity(), model.sensitivity()]
    if isinstance(model, cp.NESTER):
        found += [model.predict(NEW), model.average_effect(NEW, by="region"), model.programs_]
    else:
        found += [model.recommend(NEW, share=0.3, budget={"cost": 20}), model.evaluate(NEW)]
        found += [model.dose_response(NEW), model.embed(NEW).subjects, model.curves().table]
        limits = {"capacity": {11: 5}, "at_most": {"region": {"west": 5}}, "budget": {"cost": 30}}
        limits["eligible"] = NEW.age > 25
        found += [
            model.recommend(NEW, explore=0.3, **limits),
            model.evaluate(NEW, by="member", **limits),
        ]
        found += [
            model.freeze(NEW, **limits).recommend(NEW, eligible=True),
            model.rules(NEW, share=0.3).table,
        ]
        found += [model.reprice(maximize=cp.Effect("sales") - cp.Cost(1)).evaluate()]
    model.score(NEW), model.to_arviz(draws=10), model.model_(), model.report()
    model.save(folder / "model")
    return found


MODELS = {
    "arms": lambda **how: nester(program=None, cluster="shop", **how).fit(LOG),
    "dose": lambda **how: nester(
        program=None, treatment="spend", covariates=["age", "region"], **how
    ).fit(LOG),
    "policy": lambda **how: ctpm(**OFFERS, **how).fit(LOG, candidates=make_catalogue()),
}
on_a_real_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.slow
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_every_call_runs_on_another_device_and_gives_the_same(make, tmp_path):
    expected = ask_everything(make(), tmp_path)
    with pretend_gpu():
        model = make(device="cuda")
        assert model._analysis.fitted.models.outcomes[0].best.mean.device.type == "cuda"
        found = ask_everything(model, tmp_path)
    for table, wanted in zip(found, expected, strict=True):
        assert_frame_equal(table, wanted, rtol=1e-3, atol=1e-4)
    assert cp.load(tmp_path / "model").device == "cpu"


def test_changing_the_device_after_a_fit_changes_no_answer():
    for model in (nester().fit(LOG), ctpm().fit(LOG)):
        expected = answers(model, NEW)
        with pretend_gpu():
            assert_frame_equal(answers(model.set_params(device="cuda"), NEW), expected)


@pytest.mark.slow
def test_the_random_state_seeds_the_gpus_generator(monkeypatch):
    monkeypatch.setattr(nuts, "WARMUP", 5)
    monkeypatch.setattr(nuts, "DRAWS", 5)
    seeds = []
    for state in (0, 0, 1):
        with pretend_gpu() as generator:
            nester(inference="nuts", device="cuda", random_state=state).fit(LOG)
        seeds.append(generator.manual_seed.call_args_list)
    assert seeds[0] == seeds[1] != seeds[2]


@on_a_real_gpu
@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_a_model_from_a_real_gpu_answers_alike_on_the_cpu(make, tmp_path):
    model = make(device="cuda")
    ask_everything(model, tmp_path)
    loaded = cp.load(tmp_path / "model")
    ask = answers if isinstance(model, cp.CTPM) else cp.NESTER.predict
    assert_frame_equal(ask(loaded, NEW), ask(model, NEW), rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=on_a_real_gpu)])
@pytest.mark.parametrize("estimator", ["doubly_robust", "ipw"])
def test_networks_costs_and_budgets_run_on_another_device(is_real, estimator, monkeypatch):
    monkeypatch.setattr(outcome_models, "TOWER_ROWS", 0)
    monkeypatch.setattr(outcome_models.OutcomeLearner, "_share", lambda *_: 0.5)
    monkeypatch.setattr(tower_training, "STEPS", (5, 5))
    market = cp.datasets.make_market("simple", 400)
    with nullcontext() if is_real else pretend_gpu():
        profit = cp.Effect("revenue") - cp.Effect("cost")
        policy = cp.CTPM(**market.roles, maximize=profit, estimator=estimator, device="cuda")
        plan = policy.fit(market.log).recommend(market.log, budget={"cost": 20, "revenue": 500})
    assert 10 < policy.spend(plan).predicted["cost"] <= 20.001
