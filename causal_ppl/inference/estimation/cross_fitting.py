"""Refitting on halves of the rows."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from causal_ppl.frames.log import Log
from causal_ppl.inference.estimation.learner import Learner, Models
from causal_ppl.inference.estimation.nuisance import Nuisance
from causal_ppl.inference.estimation.user_models import best_shares
from causal_ppl.runtime import draw_seed, run_all

# How many times the rows are cut in two. With many rows, halves differ little, and cost much.
SPLITS, FEWER_SPLITS, MANY_ROWS = 3, 2, 50_000


def refit_count(rows: int, splits: int = SPLITS) -> int:
    return 2 * (min(splits, FEWER_SPLITS) if rows > MANY_ROWS else splits)


def cross_fit(
    log: Log,
    learner: Learner,
    seed: int,
    n_jobs: int | None,
    bar: tqdm | None,
    splits: int = SPLITS,
) -> Nuisance:
    """Cut the rows in two, several times, and repeat the whole procedure on each half."""
    rng = np.random.default_rng(seed)
    splits = refit_count(len(log), splits) // 2
    fold = torch.stack([log.folds(2, rng) + 2 * split for split in range(splits)], 1)
    tasks = [(learner, log, fold[:, k // 2] != k, draw_seed(rng)) for k in range(2 * splits)]
    return stack(Nuisance(log, fold, tuple(run_all(_refit, tasks, n_jobs, bar))))


def _refit(learner: Learner, log: Log, rows: Tensor, seed: int) -> Models:
    part = replace(log[rows], propensity=None)
    return learner.with_users(learner.fit(part, seed), part, seed)


def stack(nuisance: Nuisance) -> Nuisance:
    """Give the user's models the shares that predict these unseen rows best."""
    if nuisance.models[0].users is None:
        return nuisance

    def predictions(models: Models, log: Log, _: Tensor) -> list[Tensor]:
        assert models.users is not None
        outcomes = models.predict(log) if models.outcomes else log.y[:, :0]
        chance, alone = models.logging.treated(log), models.users.alone()
        return [outcomes, alone.outcomes(log, outcomes), chance, alone.treated(log, chance)]

    shares = best_shares(replace(nuisance.log, y=nuisance.y), *nuisance.each(predictions))
    return replace(nuisance, models=tuple(m.with_shares(shares) for m in nuisance.models))
