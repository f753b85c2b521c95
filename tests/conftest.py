"""Each test process, and each process that it starts, computes on one thread."""

import os

os.environ["OMP_NUM_THREADS"] = "1"
