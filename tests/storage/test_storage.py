"""Saving and loading."""

import dataclasses
import datetime
import json
import os
import pickle
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
from fixtures import make
from fixtures.own_parts import Reluctance, Wave
from fixtures.tables import (
    OFFERS,
    SMALL_GRAMMAR,
    answers,
    ctpm,
    make_catalogue,
    make_log,
    nester,
)
from pandas.testing import assert_frame_equal, assert_series_equal
from safetensors import safe_open

import causal_ppl as cp
from causal_ppl import storage
from causal_ppl.models import PolicyFactor, Primitive
from causal_ppl.storage import container
from causal_ppl.storage.encoding import Reader, Writer
from causal_ppl.storage.schema import PARTS, RECORDS, build, describe

pytestmark = pytest.mark.filterwarnings("ignore::causal_ppl.CausalWarning")

ROWS = 331  # a prime, so that no table of the model has this length by accident
LOG, NEW = make_log(ROWS), make_log(120, seed=1)
LOG["sales"] += 2 * np.sin(3 * (LOG.spend - LOG.spend.mean()) / LOG.spend.std())
LOG["customer"] = LOG.index.map("customer-{}".format)
LOG.loc[0, "region"] = "Tristan da Cunha"
LOG.index = LOG.index.map("row-{}".format)
NEW["customer"] = NEW.index

IN_NEW_PROCESS = """
import sys, pandas, causal_ppl
from storage import test_storage
for path in sys.argv[1:]:
    pandas.to_pickle(test_storage.everything(causal_ppl.load(path)), path + ".results")
"""


def everything(model):
    """Answers for new rows, estimates from new rows, and stored summaries."""
    diagnostics = [model.overlap(), model.balance(), model.balance(NEW)]
    if isinstance(model, cp.NESTER):
        summaries = [model.average_effect(target=target) for target in ("all", "treated")]
        summaries += [model.average_outcome(), model.programs_, *diagnostics]
        return [model.effect(NEW), model.predict(NEW), model.average_effect(NEW), *summaries]
    plans = [model.recommend(NEW), model.recommend(NEW, share=0.3, budget={"cost": 40})]
    tables = [model.dose_response(NEW), model.embed(NEW).subjects, model.evaluate(NEW)]
    return [*plans, *tables, model.evaluate(), model.curves().table, *diagnostics]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each estimator, with a part that a user wrote, and its file."""
    grammar = SMALL_GRAMMAR.adding(Wave(columns=["spend"], frequency=3.0))
    policy = ctpm(**OFFERS, factors=[Reluctance(strength=1e3)], cluster="customer")
    models = {
        "nester": nester(grammar=grammar, cluster="customer").fit(LOG),
        "ctpm": policy.fit(LOG, candidates=make_catalogue()),
    }
    folder = tmp_path_factory.mktemp("models")
    for name, model in models.items():
        model.save(folder / name)
    return {name: (model, folder / name) for name, model in models.items()}


@pytest.fixture(params=["nester", "ctpm"])
def pair(request, saved):
    return saved[request.param]


def header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def round_trip(content, folder):
    writer = Writer(describe)
    container.write(writer(content), writer.tensors, folder / "content")
    _, structure, tensors = container.read(folder / "content")
    return build(Reader(tensors)(structure), {})


@pytest.mark.slow
def test_a_new_process_gives_the_same_results(saved):
    paths = [path for _, path in saved.values()]
    command = [sys.executable, "-c", IN_NEW_PROCESS, *paths]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    for model, path in saved.values():
        for loaded, live in zip(pd.read_pickle(f"{path}.results"), everything(model), strict=True):
            assert_frame_equal(loaded, live, rtol=1e-9)


def test_a_loaded_model_keeps_its_settings_and_can_be_saved_again(pair, tmp_path):
    model, loaded = pair[0], cp.load(pair[1])
    assert repr(loaded) == repr(model)
    assert (loaded.notes_, loaded.n_rows_) == (model.notes_, ROWS)
    loaded.save(tmp_path / "again")
    assert header(tmp_path / "again") == header(pair[1])


@pytest.mark.slow
def test_a_users_own_parts_are_in_use_after_loading(saved):
    assert "wave(spend)" in str(cp.load(saved["nester"][1]).program_)
    plan = cp.load(saved["ctpm"][1]).recommend(NEW)
    assert plan.treat[NEW.age.between(48, 57)].any()
    assert not plan.treat[NEW.age > 63].any()


def test_a_users_own_part_is_never_imported_by_its_name(pair, monkeypatch):
    monkeypatch.delitem(Primitive.registry, "user.Wave")
    monkeypatch.delitem(PolicyFactor.registry, "user.Reluctance")
    assert b"own_parts" not in pair[1].read_bytes()
    with pytest.raises(storage.ModelFileError, match=r"'(Wave|Reluctance)'.*Import or define"):
        cp.load(pair[1])


def test_a_part_that_its_settings_do_not_rebuild_is_refused(tmp_path):
    class Forgetful(PolicyFactor):
        def __init__(self, strength=0.0):
            super().__init__()
            self.strength = strength

    with pytest.raises(TypeError, match=r"Forgetful cannot be saved.*super"):
        round_trip(Forgetful(3.0), tmp_path)


def test_a_subclass_loads_as_its_estimator(tmp_path):
    class Mine(cp.NESTER):
        pass

    model = Mine(**nester().get_params()).fit(LOG)
    model.save(tmp_path / "model")
    assert_frame_equal(cp.load(tmp_path / "model").effect(NEW), model.effect(NEW))


def test_the_file_holds_no_subjects_row(pair):
    content = pair[1].read_bytes()
    assert not [word for word in (b"customer-", b"row-", b"Tristan") if word in content]
    tensors = safetensors.torch.load_file(pair[1]).values()
    assert not [t.shape for t in tensors if ROWS in t.shape]
    values = LOG.sales.to_numpy()
    for dtype in (np.float64, np.float32):
        assert sum(value.tobytes() in content for value in values.astype(dtype)) <= 3
    assert sum(repr(value).encode() in content for value in values.tolist()) <= 3


def test_the_structure_is_strict_json(pair):
    kind, tag, fields = json.loads(header(pair[1])["structure"], parse_constant=pytest.fail)
    assert (kind, tag, fields["estimator"]) == ("record", "model", type(pair[0]).__name__)


def test_a_loaded_model_asks_for_rows(saved):
    model, policy = (cp.load(path) for _, path in saved.values())
    with pytest.raises(ValueError, match=r"holds no rows.*`data=`"):
        model.average_effect(by="region")
    with pytest.raises(ValueError, match=r"holds no rows.*`data=`"):
        policy.evaluate(share=0.37)


@pytest.mark.parametrize(
    "rows", [LOG, LOG.tail(12), LOG.convert_dtypes()[::-1], pd.concat([NEW, LOG.head(60)])]
)
def test_a_loaded_model_knows_its_training_rows(pair, rows):
    loaded = cp.load(pair[1])
    estimate = loaded.average_effect if isinstance(loaded, cp.NESTER) else loaded.evaluate
    for method in (estimate, loaded.score):
        with pytest.raises(ValueError, match="was fitted on"):
            method(rows)
    assert_frame_equal(answers(loaded, rows), answers(pair[0], rows))


@pytest.mark.parametrize(
    "settings",
    [
        {"program": "cfr"},
        {"treatment": "spend", "covariates": ["age"], "grammar": SMALL_GRAMMAR},
        {"treatment": "offer", "control": 11, "propensity": {12: 0.3, 13: 0.3}, "program": None},
        {"outcome": "member", "covariates": pd.Index(["age", "spend"]), "weights": "discount"},
    ],
)
def test_other_kinds_of_model_load(settings, tmp_path):
    model = nester(**settings).fit(LOG.head(150))
    model.save(tmp_path / "model")
    loaded = cp.load(tmp_path / "model")
    assert_frame_equal(loaded.predict(NEW), model.predict(NEW))
    assert_frame_equal(loaded.average_effect(), model.average_effect())


@pytest.mark.parametrize(
    "labels",
    [
        (False, True),
        (Decimal("0.10"), Decimal("0.25")),
        (pd.Interval(0, 1), pd.Interval(1, np.inf)),
        (datetime.date(2024, 1, 1), datetime.date(2024, 2, 1)),
        (pd.Timestamp("2024-01-01", tz="UTC"), pd.Timestamp("2024-02-01", tz="UTC")),
        (pd.Timedelta(0), pd.Timedelta(days=7)),
        (pd.Period("2024-01"), pd.Period("2024-02")),
    ],
)
def test_labels_of_any_kind_come_back(labels, tmp_path):
    model = nester(control=labels[0]).fit(LOG.assign(mailed=[labels[arm] for arm in LOG.mailed]))
    model.save(tmp_path / "model")
    loaded = cp.load(tmp_path / "model")
    assert loaded.average_outcome().index.tolist() == list(labels)
    assert_frame_equal(loaded.effect(NEW, labels[1]), model.effect(NEW))


def test_tables_come_back(tmp_path):
    table = NEW.drop(columns="customer").set_index(["region", "age"]).assign(word="x")[::-1]
    assert_frame_equal(round_trip(table, tmp_path), table)
    assert_series_equal(round_trip(table.sales, tmp_path), table.sales)


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    foreign = dataclasses.make_dataclass("Foreign", [])
    for value in (foreign(), object(), len, next(NEW.itertuples())):
        with pytest.raises(TypeError, match="cannot be saved"):
            round_trip(value, tmp_path)


@pytest.mark.parametrize("failure", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file(saved, tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    path = tmp_path / "model"
    path.write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        saved["nester"][0].save(path)
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


def test_saving_over_a_private_file_keeps_it_private(saved, tmp_path):
    path = tmp_path / "model"
    path.touch(0o600)
    mode = path.stat().st_mode
    saved["nester"][0].save(path)
    assert path.stat().st_mode == mode


def test_a_wrong_path_is_named(saved, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        saved["nester"][0].save(tmp_path / "absent" / "model")
    with pytest.raises(FileNotFoundError, match="absent"):
        cp.load(tmp_path / "absent")


def test_foreign_and_truncated_files_are_refused_and_never_run(saved, tmp_path):
    class Trap:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    whole, weights = saved["nester"][1].read_bytes(), safetensors.torch.save({"w": torch.ones(1)})
    for content in (b"", b"a,b\n1,2\n", pickle.dumps(Trap()), weights, whole[:-1], whole[:99]):
        (tmp_path / "model").write_bytes(content)
        with pytest.raises(storage.ModelFileError, match="not a causal_ppl model, or is truncated"):
            cp.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(saved, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", storage.FORMAT + 1)
        saved["nester"][0].save(tmp_path / "model")
    with pytest.raises(storage.ModelFileError, match=r"newer than this version.*Upgrade"):
        cp.load(tmp_path / "model")


@pytest.mark.parametrize("path", sorted(make.FOLDER.glob("format_*/*.cppl")), ids=lambda p: p.stem)
def test_files_of_every_released_format_still_give_their_results(path):
    results = make.results(cp.load(path))
    for key, saved in json.loads(path.with_suffix(".json").read_text()).items():
        found = json.loads(results[key].reset_index().to_json(orient="split"))
        now, then = (pd.DataFrame(t["data"], columns=t["columns"]) for t in (found, saved))
        if key in ("effect", "predict", "dose_response"):
            assert (now.sd >= then.sd * (1 - 1e-4)).all()
            then = then.drop(columns=["sd", "lower", "upper"])
        # The fifth subject's region is missing, which it never was at fit.
        if key in ("effect", "predict") or key.startswith("recommend"):
            then.loc[4, "supported"] = now.supported[4]
        if key.startswith("recommend"):  # which of several equal scores is treated is left to a lot
            now, then = (
                t.assign(treat=t.groupby(t.score.round(5)).treat.transform("sum"))
                for t in (now, then)
            )
        assert_frame_equal(now[then.columns], then, check_dtype=False, rtol=1e-4, atol=1e-5)


def test_a_primitive_that_was_redefined_is_refused(saved, monkeypatch):
    monkeypatch.setattr(Wave, "compute", lambda self, params, inputs: inputs.x[..., 0])
    with pytest.raises(storage.ModelFileError, match="no longer computes"):
        cp.load(saved["nester"][1])


def numbers_in(path):
    """Every number in a file, from its header and from its tensors."""
    found = re.findall(r"-?\d+\.\d+(?:e-?\d+)?", header(path)["structure"])
    tensors = safetensors.torch.load_file(path).values()
    return np.concatenate([np.array(found, float), *(t.double().flatten() for t in tensors)])


def test_the_file_holds_no_subjects_exact_value(tmp_path):
    rng, log = np.random.default_rng(0), make_log(300)
    log = log.assign(spend=rng.lognormal(10, 1, 300), minutes=rng.lognormal(6, 0.5, 300))
    log = log.assign(lab=np.nan, claim=0.0, level=rng.choice([10.0, 20.0], 300))
    log.loc[7, "lab"], log.loc[9, "claim"], log.loc[log.mailed.idxmax(), "level"] = (
        1234.567,
        98765.43,
        31.7321,
    )
    log["sales"] += np.log(log.minutes) + 9 * (log.claim > 0)
    columns = ["spend", "lab", "claim"]
    for model in (
        nester(covariates=columns, treatment="minutes", program=None),
        ctpm(covariates=columns, dose="minutes"),
        ctpm(covariates=columns, dose="level"),
    ):
        model.fit(log).save(tmp_path / "model")
        saved, schema = numbers_in(tmp_path / "model"), model._analysis.schema
        features = [*schema.covariates.features, schema.actions.doses.feature]
        # Also as they would read once decoded, and a mean as it would once multiplied out.
        readings = [saved, 300 * saved, *(f.center + f.scale * saved for f in features)]
        readings = np.sort(np.concatenate(readings))
        for secret in (*log.spend, *log.minutes, 1234.567, 98765.43, 31.7321):
            assert np.diff(readings.searchsorted(secret * np.array([1 - 1e-10, 1 + 1e-10]))) == 0


def test_a_change_in_how_decisions_are_made_is_refused(saved, monkeypatch):
    monkeypatch.setattr(Reluctance, "log_weight", lambda self, params, embedding, choice: 5.0)
    with pytest.raises(storage.ModelFileError, match="no longer computes"):
        cp.load(saved["ctpm"][1])


def test_no_class_or_function_name_is_part_of_the_format(pair):
    names = [kind.__name__ for kind, _ in RECORDS.values()] + [k.__name__ for k in PARTS.values()]
    assert [name for name in names if f'"{name}"' in header(pair[1])["structure"]] == []


@pytest.mark.parametrize("name", ["doses", "ipw"])
def test_a_migrated_model_can_be_saved_in_the_present_format(name, tmp_path):
    old = cp.load(make.FOLDER / "format_1" / f"{name}.cppl")
    old.save(tmp_path / "model")
    assert header(tmp_path / "model")["causal_ppl"] == str(storage.FORMAT)
    for key, table in make.results(cp.load(tmp_path / "model")).items():
        assert_frame_equal(table, make.results(old)[key])
