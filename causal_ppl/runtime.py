"""Seeds, chunks, parallel work, progress and warnings."""

import inspect
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import joblib
import numpy as np
import torch
from tqdm.auto import tqdm

T = TypeVar("T")

CHUNK_CELLS = 2_000_000
_GENERATOR_LOCK = threading.RLock()


class CausalWarning(UserWarning):
    """Something about the data that bears on whether to believe the answer."""


def warn(message: str) -> None:
    """Warn at the user's own line, however deep the call."""

    package, level = str(Path(__file__).parent) + os.sep, 1
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CausalWarning, stacklevel=level)


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows, each small enough that a `width`-wide table of it stays in cache."""
    size = max(16, CHUNK_CELLS // max(width, 1))
    for start in range(0, max(rows, 1), size):
        yield slice(start, min(start + size, rows))


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


@contextmanager
def torch_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for a block, for code that takes no generator.

    The generator is the process's own, as is Pyro's stack of handlers, so threads take turns.
    """
    with _GENERATOR_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def progress_bar(label: str, show: bool, total: int | None = None) -> tqdm:
    """A bar that appears only once the work has taken two seconds."""
    return tqdm(desc=label, total=total, disable=not show, delay=2, leave=False, unit="step")


def run_all(
    work: Callable[..., T], tasks: Sequence[tuple[Any, ...]], n_jobs: int | None, bar: tqdm | None
) -> list[T]:
    """Apply `work` to each task through joblib, on whichever backend the caller has chosen."""
    width = 1 if len(tasks) == 1 else joblib.effective_n_jobs(n_jobs)
    results: list[T] = []
    # Waves let the bar move without generator support, which the Dask backend lacks.
    with joblib.Parallel(n_jobs=n_jobs if width > 1 else 1, max_nbytes=None) as parallel:
        for start in range(0, len(tasks), width):
            wave = tasks[start : start + width]
            results += parallel(joblib.delayed(work)(*task) for task in wave)
            if bar is not None:
                bar.update(len(wave))
    return results
