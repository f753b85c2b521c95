"""Seeds, chunks, parallel work, progress, warnings, and keeping out of global state."""

import contextlib
import inspect
import multiprocessing
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pyro
import torch
from tqdm.auto import tqdm

CHUNK_CELLS = 2_000_000
# Pyro's handlers and settings, and torch's generators, belong to the process.
_GLOBAL_STATE = threading.RLock()
_MUTED = ContextVar("muted", default=False)
_NOTES: ContextVar[list[str] | None] = ContextVar("notes", default=None)


class CausalWarning(UserWarning):
    """Something about the data that bears on whether to believe the answer."""


def note(message: str) -> None:
    """Record something that the fit in progress left out or had to limit."""
    notes = _NOTES.get()
    if notes is not None and message not in notes:
        notes.append(message)


def warn(message: str) -> None:
    """Warn at the user's own line, however deep the call. During a fit, note it too."""
    note(message)
    if _MUTED.get():
        return
    ours = (str(Path(__file__).parent) + os.sep, contextlib.__file__)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, CausalWarning, stacklevel=level)


@contextmanager
def muted() -> Iterator[None]:
    """For work on another machine, where nobody would see a warning."""
    token = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(token)


@contextmanager
def taking_notes() -> Iterator[list[str]]:
    """Collect this thread's notes and warnings."""
    notes: list[str] = []
    token = _NOTES.set(notes)
    try:
        yield notes
    finally:
        _NOTES.reset(token)


@contextmanager
def default_modes() -> Iterator[None]:
    """Leave the caller's inference mode and autocast, and track no gradients until asked."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield


@contextmanager
def own_pyro() -> Iterator[None]:
    """Use Pyro in turn with other threads, unseen by the caller's handlers and settings."""
    with _GLOBAL_STATE, pyro.settings.context(**pyro.settings.get()), pyro.poutine.block():
        yield


@contextmanager
def torch_seed(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU's generator and the device's for a block, for code that takes no generator."""
    gpus = [device.index or 0] if device.type == "cuda" else []
    with _GLOBAL_STATE, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
        yield


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def chunks(rows: int, width: int) -> Iterator[slice]:
    """Slices of rows, each small enough that a `width`-wide table of it stays in cache."""
    size = max(16, CHUNK_CELLS // max(width, 1))
    for start in range(0, max(rows, 1), size):
        yield slice(start, min(start + size, rows))


class _Bar(tqdm):
    """tqdm's own lock is a multiprocessing one, and making it would fix the start method."""

    _lock = threading.RLock()
    monitor_interval = 0


def progress_bar(label: str, show: bool, total: int, unit: str = "fit") -> tqdm:
    """A bar in a terminal or a notebook, never in a log, once the work has taken two seconds."""
    is_watched = sys.stderr is not None and (
        sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    )
    settings: dict[str, Any] = {"delay": 2, "leave": False, "miniters": 0, "smoothing": 0}
    return _Bar(desc=label, total=total, unit=unit, disable=not (show and is_watched), **settings)


def run_all[T](
    work: Callable[..., T], tasks: Sequence[tuple[Any, ...]], n_jobs: int | None, bar: tqdm | None
) -> list[T]:
    """Apply `work` to each task through joblib, on whichever backend the caller has chosen."""
    width = 1 if len(tasks) == 1 else joblib.effective_n_jobs(n_jobs)
    results: list[T] = []
    # Waves let the bar move without generator support, which the Dask backend lacks.
    with _pool(n_jobs if width > 1 else 1) as parallel:
        for start in range(0, len(tasks), width):
            wave = tasks[start : start + width]
            for result, notes in parallel(joblib.delayed(_run)(work, task) for task in wave):
                results.append(result)
                for message in notes:
                    note(message)
            if bar is not None:
                bar.update(len(wave))
    return results


def _pool(n_jobs: int | None) -> joblib.Parallel:
    """joblib's constructor fixes multiprocessing's start method, which is the user's to choose."""
    with _GLOBAL_STATE:
        chosen = multiprocessing.get_start_method(allow_none=True)
        pool = joblib.Parallel(n_jobs=n_jobs, max_nbytes=None)
        multiprocessing.set_start_method(chosen, force=True)
    return pool


def _run[T](work: Callable[..., T], task: tuple[Any, ...]) -> tuple[T, list[str]]:
    with default_modes(), taking_notes() as notes:
        return work(*task), notes
