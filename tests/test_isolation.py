"""A model neither changes nor depends on the rest of its process."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pyro
import pytest
import torch
from fixtures.process_state import process_state
from fixtures.tables import SMALL_GRAMMAR, answers, ctpm, make_log, nester
from pandas.testing import assert_frame_equal

import causal_ppl as cp
from causal_ppl.frames.fingerprints import Fingerprint
from causal_ppl.inference.fitting import nuts
from causal_ppl.runtime import progress_bar

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

LOG, NEW = make_log(), make_log(120, seed=1)
ON_IMPORT = """
import sys
from fixtures.process_state import process_state
before = process_state()
import causal_ppl
assert process_state() == before
assert not {"matplotlib", "jinja2", "xarray"} & set(sys.modules)
"""
AFTER_A_FIT = """
import multiprocessing, sys
from fixtures.tables import ctpm, make_log
ctpm(progress=True).fit(make_log()).balance()
multiprocessing.set_start_method("spawn")
assert "torch._dynamo" not in sys.modules
"""


def searching(**settings):
    return nester(grammar=SMALL_GRAMMAR, **settings)


def summary(model, data=None):
    return model.average_effect(data) if isinstance(model, cp.NESTER) else model.evaluate(data)


@pytest.fixture(scope="module", params=[searching, ctpm])
def make(request):
    return request.param


@pytest.fixture(scope="module")
def model(make):
    return make().fit(LOG)


@pytest.fixture
def short_chains(monkeypatch):
    monkeypatch.setattr(nuts, "WARMUP", 10)
    monkeypatch.setattr(nuts, "DRAWS", 10)


@pytest.fixture
def users_own_settings():
    """A process that has been set up otherwise than by default."""
    threads = torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(2)
    with pyro.get_param_store().scope(), pyro.validation_enabled(False), torch.random.fork_rng():
        torch.manual_seed(5)
        pyro.param("policy_subject", torch.ones(3))
        yield
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads)


def test_importing_changes_nothing_and_loads_nothing_for_display():
    run = subprocess.run([sys.executable, "-c", ON_IMPORT], cwd=Path(__file__).parent)
    assert run.returncode == 0


@pytest.mark.slow
def test_a_fit_neither_changes_nor_feels_the_users_settings(make, model, request, tmp_path):
    expected = answers(model, NEW), summary(model)
    request.getfixturevalue("users_own_settings")
    before = process_state()
    fitted = make().fit(LOG)
    fitted.save(tmp_path / "model")
    results = answers(cp.load(tmp_path / "model"), NEW), summary(fitted)
    assert process_state() == before
    for result, wanted in zip(results, expected, strict=True):
        assert_frame_equal(result, wanted, atol=1e-4)


def test_sampling_and_an_unseeded_fit_change_nothing(short_chains):
    before = process_state()
    nester(inference="nuts", random_state=None).fit(LOG)
    assert process_state() == before


def test_a_fit_inside_the_users_own_pyro_model_adds_no_sites(make, model):
    with pyro.poutine.trace() as outer, torch.no_grad():
        fitted = make().fit(LOG)
    assert not outer.trace.nodes
    assert_frame_equal(answers(fitted, NEW), answers(model, NEW), check_exact=True)


def test_a_model_is_untouched_by_other_fits_and_by_edits_to_its_table(make, model):
    table = LOG.copy()
    first = make().fit(table)
    make(covariates=["spend"]).fit(NEW)
    table.loc[:, ["sales", "age"]] = 0
    answered, summarised = answers(first, NEW), summary(first)
    answered.iloc[:, 3] = summarised.iloc[:, 0] = 0.0
    assert_frame_equal(answers(first, NEW), answers(model, NEW), check_exact=True)
    assert_frame_equal(summary(first), summary(model), check_exact=True)


def test_scoring_from_several_threads(model):
    tables = [NEW.sample(100, random_state=seed) for seed in range(8)]

    def score(table):
        return answers(model, table), summary(model, table)

    with ThreadPoolExecutor(4) as pool:
        for together, alone in zip(pool.map(score, tables), map(score, tables), strict=True):
            assert_frame_equal(together[0], alone[0], check_exact=True)
            assert_frame_equal(together[1], alone[1], check_exact=True)


@pytest.mark.slow
def test_chains_and_folds_on_threads_give_the_same_answer(short_chains):
    expected, before = nester(inference="nuts").fit(LOG), process_state()
    with joblib.parallel_config(backend="threading"):
        fitted = nester(inference="nuts", n_jobs=2).fit(LOG)
        assert_frame_equal(summary(fitted), summary(expected))
    assert_frame_equal(fitted.effect(NEW), expected.effect(NEW))
    assert process_state() == before


@pytest.mark.slow
def test_a_failed_or_interrupted_fit_leaves_the_earlier_one(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    for model in (nester().fit(LOG), ctpm().fit(LOG)):
        expected = answers(model, NEW)
        with pytest.raises(ValueError, match="missing"):
            model.fit(NEW.assign(sales=np.nan))
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Fingerprint, "of", interrupt)  # the last step of a fit
            model.fit(NEW)
        assert model.n_rows_ == len(LOG)
        assert_frame_equal(answers(model, NEW), expected, check_exact=True)


@pytest.mark.slow
def test_fits_on_several_threads_agree(make, model):
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: answers(make().fit(LOG), NEW), range(3)):
            assert_frame_equal(found, answers(model, NEW))


@pytest.mark.slow
@pytest.mark.parametrize("mode", [torch.inference_mode, partial(torch.autocast, "cpu")])
def test_the_callers_torch_modes_change_nothing(mode, tmp_path):
    def everything():
        model, policy = nester(program="cfr").fit(LOG), ctpm(dose="discount").fit(LOG)
        model.save(tmp_path / "model")
        loaded = cp.load(tmp_path / "model")
        return loaded.effect(NEW), model.average_effect(scale="ratio"), policy.evaluate(NEW)

    with mode():
        inside = everything()
    for found, expected in zip(inside, everything(), strict=True):
        assert_frame_equal(found, expected)


def test_sampling_leaves_torchs_own_validation_setting(short_chains):
    with pyro.settings.context(validate_distributions_torch=False):
        nester(inference="nuts").fit(LOG)
        assert not torch.distributions.Distribution._validate_args


@pytest.mark.slow
def test_a_fit_leaves_the_start_method_open_and_loads_no_compiler():
    run = subprocess.run([sys.executable, "-c", AFTER_A_FIT], cwd=Path(__file__).parent)
    assert run.returncode == 0


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_bar_has_a_total_and_stays_out_of_logs(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    with progress_bar("searching", True, 7) as bar:
        bar.update()
        bar.refresh()
    assert ("1/7" in stream.getvalue()) if is_terminal else not stream.getvalue()
