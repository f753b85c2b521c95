"""NUTS on a program's posterior, whitened by its Laplace fit."""

import numpy as np
import pyro
import torch
from pyro.infer import NUTS
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.inference.ensemble.mixture import Chains
from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.jacobians import jacobian
from causal_ppl.models.likelihood import Likelihood, log_joint
from causal_ppl.runtime import draw_seed, run_all, torch_seed, warn

CHAINS, WARMUP, DRAWS = 4, 100, 500


def sample(
    fit: Fit, likelihood: Likelihood, seed: int, n_jobs: int | None, bar: tqdm | None
) -> Chains:
    rng = np.random.default_rng(seed)
    runs = run_all(_chain, [(fit, likelihood, draw_seed(rng)) for _ in range(CHAINS)], n_jobs, bar)
    stacked = {name: torch.stack([run[name] for run in runs]) for name in runs[0]}
    return Chains(stacked.pop("draws"), stacked)


def complaints(chains: Chains) -> list[str]:
    """Warn of chains that cannot be trusted, and return the same sentences."""
    worst = float(split_gelman_rubin(chains.draws).max())
    diverged = int(chains.stats["diverging"].sum())
    if worst <= 1.05 and not diverged:
        return []
    note = (
        f"NUTS had {diverged} divergences and an R-hat of up to {worst:.2f}. Networks often do, "
        "since their weights have many modes; check that the chains agree on the effects, or use "
        "inference='laplace'."
    )
    warn(note)
    return [note]


def _chain(fit: Fit, likelihood: Likelihood, seed: int) -> dict[str, Tensor]:
    root = torch.linalg.cholesky(fit.covariance)
    design = (
        jacobian(fit.program, fit.mean, likelihood.log.inputs()) if fit.program.is_linear else None
    )

    def potential(point: dict[str, Tensor]) -> Tensor:
        flat = fit.mean + root @ point["white"]
        return -log_joint(fit.program, flat, fit.precision, likelihood, fit.noise, design)

    kernel = NUTS(
        potential_fn=potential,
        step_size=0.5,
        adapt_mass_matrix=not fit.program.is_linear,
        target_accept_prob=0.85 if fit.program.is_linear else 0.95,
        max_tree_depth=7,
    )
    draws, steps = [], []
    with torch_seed(seed), torch.enable_grad(), pyro.poutine.block():
        point = {"white": torch.randn(len(root), dtype=torch.float64).to(root)}
        kernel.initial_params = point
        kernel.setup(WARMUP)
        for _ in range(WARMUP + DRAWS):
            point = kernel.sample(point)
            draws.append(point["white"].detach())
            steps.append(kernel.step_size)
        diverging = torch.zeros(DRAWS, dtype=torch.bool)
        diverging[[draw for draw in kernel.diagnostics()["divergences"] if draw < DRAWS]] = True
    energies = [-potential({"white": white}) for white in draws[WARMUP:]]
    return {
        "draws": fit.mean + torch.stack(draws[WARMUP:]) @ root.T,
        "lp": torch.stack(energies),
        "step_size": torch.tensor(steps[WARMUP:]),
        "diverging": diverging,
    }
