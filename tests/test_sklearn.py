"""Both estimators inside scikit-learn."""

import pickle

import numpy as np
import pytest
from fixtures.tables import SMALL_GRAMMAR, answers, ctpm, make_log, nester
from pandas.testing import assert_frame_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.validation import check_is_fitted

from causal_ppl.models import Add, Affine, Constant, Multiply, Treated

LOG, NEW = make_log(300), make_log(300, seed=1)


@pytest.fixture(scope="module", params=[lambda: nester(grammar=SMALL_GRAMMAR), ctpm])
def model(request):
    return request.param().fit(LOG)


def test_a_clone_has_the_settings_and_no_fit(model):
    twin = clone(model)
    assert twin.get_params() == model.get_params()
    check_is_fitted(model)
    with pytest.raises(NotFittedError):
        check_is_fitted(twin)
    with pytest.raises(NotFittedError):
        answers(twin, NEW)
    assert vars(twin).keys() == twin.get_params().keys()


def test_set_params_takes_effect_at_the_next_fit_only(model):
    twin = pickle.loads(pickle.dumps(model))
    assert twin.set_params(covariates=["spend"], treatment="member") is twin
    assert twin.get_params()["covariates"] == ["spend"]
    assert_frame_equal(answers(twin, NEW), answers(model, NEW))
    with pytest.raises(ValueError, match="Invalid parameter 'depth'"):
        twin.set_params(depth=3)


def test_a_pickled_model_answers_alike_and_keeps_its_rows(model):
    twin = pickle.loads(pickle.dumps(model))
    assert_frame_equal(answers(twin, NEW), answers(model, NEW))
    assert twin.encode().x.equal(model.encode().x)


@pytest.mark.slow
def test_cross_val_score_gives_the_policys_value():
    scores = cross_val_score(ctpm(), make_log(600), cv=2, error_score="raise")
    assert scores.mean() == pytest.approx(0.25, abs=0.15)  # half of the subjects gain 0.5


@pytest.mark.slow
def test_cross_val_score_gives_the_mean_squared_effect_explained():
    scores = cross_val_score(nester(), make_log(900), cv=3, error_score="raise")
    assert scores.mean() == pytest.approx(2.45, abs=0.5)  # effects of 1 and 2, fitted by a line


@pytest.mark.slow
def test_grid_search_prefers_good_effects_to_a_good_fit_of_outcomes():
    log = make_log(600).eval("sales = sales + spend / 500")
    good_outcomes = Add(Constant(), Affine())
    good_effects = Add(Constant(), Multiply(Treated(), Add(Constant(), Affine(columns=["age"]))))
    grid = {"program": [good_outcomes, good_effects]}
    errors = [
        np.std(nester(program=program).fit(log).predict(log).estimate - log.sales)
        for program in grid["program"]
    ]
    search = GridSearchCV(nester(), grid, cv=2, error_score="raise").fit(log)
    assert errors[0] < errors[1]
    assert search.best_index_ == 1
    assert search.best_estimator_.effect(NEW).estimate.mean() == pytest.approx(1.5, abs=0.5)


@pytest.mark.slow
def test_grid_search_tunes_a_policy():
    grid = {"covariates": [["spend"], ["age"]]}
    split = [(np.arange(300), np.arange(300, 1_500))]
    search = GridSearchCV(ctpm(), grid, cv=split, refit=False, error_score="raise")
    assert search.fit(make_log(1_500)).best_params_ == {"covariates": ["age"]}
