"""NUTS on a program's posterior, whitened by its Laplace fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from pyro.ops.stats import split_gelman_rubin
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.inference.fitting.gauss_newton import Fit
from causal_ppl.inference.fitting.jacobians import jacobian
from causal_ppl.models.likelihood import Likelihood, log_joint
from causal_ppl.runtime import draw_seed, note, own_pyro, run_all, torch_seed, warn

CHAINS, WARMUP, DRAWS = 4, 100, 500
MAX_TREE_DEPTH = 7


@dataclass(frozen=True)
class Chains:
    """NUTS draws of a fit's parameters, shaped (chain, draw, parameter), and sample statistics."""

    draws: Tensor
    stats: dict[str, Tensor]


class _RecordingNUTS(NUTS):
    """Pyro keeps neither a trajectory's energy nor its depth, and ArviZ needs both."""

    energy, depth = 0.0, 0

    def _build_tree(self, *arguments: Any) -> Any:
        depth, energy = arguments[-2:]
        self.energy, self.depth = float(energy), max(self.depth, depth + 1)
        return super()._build_tree(*arguments)


def sample(
    fit: Fit, likelihood: Likelihood, seed: int, n_jobs: int | None, bar: tqdm | None
) -> Chains:
    rng = np.random.default_rng(seed)
    runs = run_all(_chain, [(fit, likelihood, draw_seed(rng)) for _ in range(CHAINS)], n_jobs, bar)
    stacked = {name: torch.stack([run[name] for run in runs]) for name in runs[0]}
    return Chains(stacked.pop("draws"), stacked)


def warn_if_unmixed(chains: Chains) -> None:
    worst = float(split_gelman_rubin(chains.draws).max())
    diverged = int(chains.stats["diverging"].sum())
    if worst > 1.05 or diverged:
        warn(
            f"NUTS had {diverged} divergences and an R-hat of up to {worst:.2f}. Networks often "
            "do, since their weights have many modes; check that the chains agree on the effects, "
            "or use inference='laplace'."
        )
    if capped := int(chains.stats["reached_max_treedepth"].sum()):
        note(f"{capped:,} draws of NUTS stopped at the cap on tree depth, which slows its mixing.")


def _chain(fit: Fit, likelihood: Likelihood, seed: int) -> dict[str, Tensor]:
    root = torch.linalg.cholesky(fit.covariance)
    is_product = fit.program.is_linear and not fit.program.tables
    design = jacobian(fit.program, fit.mean, likelihood.log.inputs()) if is_product else None

    def potential(point: dict[str, Tensor]) -> Tensor:
        flat = fit.mean + root @ point["white"]
        return -log_joint(fit.program, flat, fit.precision, likelihood, fit.noise, design)

    kernel = _RecordingNUTS(
        potential_fn=potential,
        step_size=0.5,
        adapt_mass_matrix=not fit.program.is_linear,
        target_accept_prob=0.85 if fit.program.is_linear else 0.95,
        max_tree_depth=MAX_TREE_DEPTH,
    )
    draws, stats = [], []
    with own_pyro(), torch_seed(seed, root.device), torch.enable_grad():
        point = {"white": torch.randn(len(root), dtype=torch.float64).to(root)}
        kernel.initial_params = point
        kernel.setup(WARMUP)
        for _ in range(WARMUP + DRAWS):
            kernel.depth = 0
            point = kernel.sample(point)
            draws.append(point["white"].detach())
            stats.append((kernel.step_size, kernel.energy, kernel.depth))
        diverging = torch.zeros(DRAWS, dtype=torch.bool)
        diverging[[draw for draw in kernel.diagnostics()["divergences"] if draw < DRAWS]] = True
    step_size, energy, depth = torch.tensor(stats[WARMUP:], dtype=torch.float64).T
    return {
        "draws": fit.mean + torch.stack(draws[WARMUP:]) @ root.T,
        "lp": torch.stack([-potential({"white": white}) for white in draws[WARMUP:]]),
        "step_size": step_size,
        "energy": energy,
        "tree_depth": depth.long(),
        "reached_max_treedepth": depth == MAX_TREE_DEPTH,
        "diverging": diverging,
    }
