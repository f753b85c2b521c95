"""Each test process, and each process that it starts, computes on one thread."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from fixtures import campaign

from causal_ppl.inference.estimation import cross_fitting

# These test reading, saving and drawing, for which two refits show as much as six.
PLUMBING = ("frames", "queries", "reporting", "storage", "test_devices.py", "test_sklearn.py")


@pytest.fixture(autouse=True, scope="module")
def refits(request):
    with pytest.MonkeyPatch.context() as patch:
        if {request.path.name, request.path.parent.name} & set(PLUMBING):
            patch.setattr(cross_fitting, "MANY_ROWS", 0)
            patch.setattr(cross_fitting, "FEWER_SPLITS", 1)
        yield


@pytest.fixture(scope="session")
def channels():
    return campaign.learn(campaign.subjects(2_500, logged=True))
