"""Our optimiser takes the same steps as torch's."""

import torch

from causal_ppl.inference.fitting.gradient_descent import Adam, schedule


def start():
    """One is transposed in memory, and one has no part in the loss."""
    values = {"wide": torch.arange(6.0).view(2, 3).T, "flat": torch.ones(2), "idle": torch.ones(1)}
    return {key: value.clone().requires_grad_() for key, value in values.items()}


def loss(params):
    return (params["wide"] @ params["flat"] - torch.arange(3)).square().sum()


def test_adam_agrees_with_torchs():
    ours, theirs = start(), start()
    optimiser = Adam(ours)
    reference = torch.optim.Adam(theirs.values(), betas=(0.9, 0.99), eps=1e-6)
    for rate in schedule(0.1, 40):
        optimiser.descend(loss(ours), rate)
        reference.param_groups[0]["lr"] = rate
        reference.zero_grad()
        loss(theirs).backward()
        reference.step()
    assert loss(ours) < loss(start()) / 10
    torch.testing.assert_close(ours, theirs)
