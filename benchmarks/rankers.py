"""The CTPM paper's baselines. Each scores whom to treat, and chooses no candidate or dose."""

import numpy as np
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import cross_val_predict

from .peers import BoostedClassifier, BoostedRegressor


def _propensity(x: np.ndarray, t: np.ndarray) -> np.ndarray:
    model = LogisticRegression(max_iter=1000)
    return cross_val_predict(model, x, t, cv=3, method="predict_proba")[:, 1].clip(0.02, 0.98)


def r_learner(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Linear, as in the paper, but with a learned propensity."""
    shift = t - _propensity(x, t)
    residual = y - cross_val_predict(LinearRegression(), x, y, cv=3)
    return LinearRegression().fit(x, residual / shift, sample_weight=shift**2).predict(new)


def causal_forest(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The paper's size of forest, rounded up to EconML's groups of four trees."""
    from econml.dml import CausalForestDML

    forest = CausalForestDML(
        model_y=BoostedRegressor(leaves=(16,)),
        model_t=BoostedClassifier(leaves=(8,)),
        discrete_treatment=True,
        n_estimators=52,
        min_samples_leaf=20,
        n_jobs=1,
        random_state=0,
    )
    return forest.fit(y, t, X=x).effect(new)


def simple_ct(x: np.ndarray, t: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """A logistic g(x) trained on the weighted effect per subject; the score is its logit."""
    chance = _propensity(x, t)
    score = (y - y.mean()) / y.std() * (t / chance - (1 - t) / (1 - chance))
    inputs, gains = torch.tensor(np.column_stack([x, np.ones(len(x))])), torch.tensor(score)
    weight = torch.zeros(inputs.shape[1], dtype=torch.float64, requires_grad=True)
    adam = torch.optim.Adam([weight], lr=0.01)
    for _ in range(650):
        adam.zero_grad()
        (-(torch.sigmoid(inputs @ weight) * gains).mean()).backward()
        adam.step()
    return np.column_stack([new, np.ones(len(new))]) @ weight.detach().numpy()


RANKERS = {ranker.__name__: ranker for ranker in (r_learner, causal_forest, simple_ct)}
