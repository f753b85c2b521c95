"""Sizes past which input is refused. docs/inputs.md gives the reasons."""

MIN_ROWS = 20
MIN_ARM_ROWS = 5
MAX_ROWS = 50_000_000
MAX_COVARIATES = 1_000
MAX_ENCODED_COLUMNS = 2_000
MAX_LEVELS = 100_000
MAX_ARMS = 20
MAX_CANDIDATES = 10_000
MAX_CANDIDATES_WITHOUT_FEATURES = 200
MAX_OUTCOMES = 10
MAX_GROUPS = 1_000
MAX_GROUP_COLUMNS = 5
MAX_QUOTAS = 10_000
MAX_STOCK_CELLS = 100_000_000
MAX_LEAVES = 64
MAX_DEPTH = 8


def refuse_above(count: int, limit: int, what: str, remedy: str) -> None:
    if count > limit:
        raise ValueError(f"{count:,} {what} is past the limit of {limit:,}. {remedy}")
