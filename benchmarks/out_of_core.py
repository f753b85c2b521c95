"""Parquet on two local workers of 2 GB each: `python -m benchmarks.out_of_core nester ctpm`."""

import os
import signal
import tempfile
import threading
import time

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from scipy.special import expit

import causal_ppl as cp

from .common import arguments
from .speed import timed

PARTITION_ROWS, COVARIATES = 500_000, ["x0", "x1", "x2", "x3", "x4"]
ROLES = {"treatment": "treated", "covariates": COVARIATES, "progress": False}


def _effect(rows: pd.DataFrame) -> pd.Series:
    """Its mean is 1."""
    return 0.5 + (rows.x1 > 0) + 0.5 * rows.x2


def _partition(number: int, count: int) -> pd.DataFrame:
    """The table is sorted by arm, so each partition has only one."""
    rng, treated = np.random.default_rng(number), number >= count / 2
    rows = pd.DataFrame(rng.normal(size=(PARTITION_ROWS, 5)), columns=COVARIATES)
    rows["x0"] += 0.5 if treated else -0.5
    y = (
        expit(2 * rows.x0)
        + rows.x3 * rows.x4
        + treated * _effect(rows)
        + rng.normal(size=len(rows))
    )
    return rows.assign(y=y).astype("float32").assign(treated=treated)


def nester(data: dd.DataFrame, client: Client) -> None:
    seconds, model = timed(cp.NESTER(**ROLES, outcome="y").fit, data)
    new = _partition(10**6, 1)[:10_000]
    found = model.effect(new)
    error = np.sqrt(np.mean((found.estimate - _effect(new)) ** 2))
    covers = _effect(new).between(found.lower, found.upper).mean()
    print(f"fit: {seconds:.0f} s, error {error:.4f}, covers {covers:.2f}", flush=True)
    (victim, process), *_ = client.run(os.getpid).items()
    killer, started = threading.Timer(20, os.kill, [process, signal.SIGKILL]), time.perf_counter()
    killer.start()
    average = model.average_effect()
    killer.cancel()
    lost = victim not in client.scheduler_info()["workers"]
    print(f"average_effect: {time.perf_counter() - started:.0f} s, a worker lost: {lost}")
    print(average.to_string(), flush=True)


def ctpm(data: dd.DataFrame, _: Client) -> None:
    seconds, policy = timed(cp.CTPM(**ROLES, maximize=cp.Effect("y") - cp.Cost(1)).fit, data)
    new = _partition(10**6, 1)
    gain = ((_effect(new) - 1) * policy.recommend(new).treat).mean()
    print(f"fit: {seconds:.0f} s, true value {gain:.4f}", flush=True)
    seconds, values = timed(policy.evaluate)
    print(f"evaluate: {seconds:.0f} s\n{values.loc['learned'].to_string()}", flush=True)


if __name__ == "__main__":
    tables = {table.__name__: table for table in (nester, ctpm)}
    asked = arguments(__doc__, tables, rows=50_000_000)
    count = asked.rows // PARTITION_ROWS
    settings = {"n_workers": 2, "threads_per_worker": 1, "memory_limit": "2GB"}
    # Dask's default hands each freed array back to the system, which is slow to give it out again.
    dask.config.set({"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None})
    with (
        tempfile.TemporaryDirectory() as folder,
        LocalCluster(**settings, host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        for number in range(count):
            _partition(number, count).to_parquet(f"{folder}/{number:04}.parquet")
        for name in asked.tables:
            tables[name](dd.read_parquet(folder), client)
