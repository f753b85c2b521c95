"""Fitted models work where Pyro draws many particles at once."""

import pyro
import pytest
import torch
from fixtures.tables import ctpm, make_log, nester
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta

LOG = make_log(120).assign(shop=lambda table: table.index % 20)


@pytest.mark.parametrize(
    "estimator",
    [nester(), nester(program="cfr", cluster="shop"), ctpm(dose="discount")],
    ids=["linear", "network and clusters", "policy"],
)
def test_vectorised_particles_give_the_loss_of_one(estimator):
    model = estimator.fit(LOG).model_
    with pyro.get_param_store().scope(), torch.random.fork_rng():
        guide = AutoDelta(model)
        one = Trace_ELBO().loss(model, guide)
        assert Trace_ELBO(3, vectorize_particles=True).loss(model, guide) == pytest.approx(
            one, 1e-4
        )


def test_parallel_predictions_are_the_sequential_ones_in_the_tables_order():
    estimator = nester().fit(LOG)
    with torch.random.fork_rng():
        drawn = Predictive(estimator.model_, num_samples=4)(observed=False)
        weights = {name: value for name, value in drawn.items() if name.endswith("weight")}
        for rows in (None, estimator.encode(LOG)):
            together = Predictive(estimator.model_, weights, parallel=True)(rows, observed=False)
            torch.testing.assert_close(together["mean"], drawn["mean"])
            assert together["outcome"].shape == (4, 120)
