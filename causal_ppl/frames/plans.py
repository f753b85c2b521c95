"""Reading what a policy needs beyond covariates, and plans that a user wrote."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns
from causal_ppl.frames.actions import Actions, positions
from causal_ppl.frames.known import names_column, per_row
from causal_ppl.frames.table import as_frame, listing, require_columns


def option_charges(amounts: Sequence[Any], actions: Actions) -> Tensor:
    """The part of each cost that depends on the option; shape (options, costs)."""
    charges = torch.zeros(len(actions.options), len(amounts), dtype=torch.float64)
    for position, amount in enumerate(amounts):
        if isinstance(amount, Mapping):
            given = {columns.level_key(label): value for label, value in amount.items()}
            if absent := [
                label for label in actions.labels if columns.level_key(label) not in given
            ]:
                raise ValueError(f"Cost({{...}}) has no amount for {listing(absent)}. Add them.")
            values = pd.Series(
                [given[columns.level_key(label)] for label in actions.labels], name="Cost"
            )
            charges[1:, position] = torch.tensor(columns.read_complete(values, "cost"))
    return charges


def row_extras(
    frame: pd.DataFrame, amounts: Sequence[Any], subject: Hashable | None
) -> dict[str, Tensor]:
    """The part of each cost that depends on the row, and a number for each row's subject."""
    charges = np.zeros((len(frame), len(amounts)))
    for position, amount in enumerate(amounts):
        if not isinstance(amount, Mapping):
            is_number = isinstance(amount, int | np.integer) or not names_column(amount)
            charges[:, position] = per_row(frame, float(amount) if is_number else amount, "Cost")
    extras = {"charges": torch.from_numpy(charges)}
    if subject is not None:
        require_columns(frame, [subject])
        codes, keys = columns.read_ids(frame[subject], "subject")
        # Hashed, so that a subject has the same number in every partition of a Dask frame.
        numbers = (pd.util.hash_array(keys, categorize=False) >> 1).astype(np.int64)
        extras["subject"] = torch.from_numpy(numbers[codes])
    return extras


def read_plan(
    name: str, plan: Any, index: pd.Index, keep: np.ndarray, actions: Actions
) -> tuple[Tensor, Tensor, Tensor]:
    """A frame like `recommend`'s, for the kept rows, as each row's treat, option and dose."""
    plan, table = as_frame(plan, f"compare[{name!r}]"), f"plan {name!r}"
    if not plan.index.equals(index):
        if plan.index.has_duplicates or not index[keep].isin(plan.index).all():
            raise ValueError(
                f"The {table} must have one row for each row of the data, on its index."
            )
        plan = plan.reindex(index)
    plan = plan[keep]
    wanted = {"treat": actions.arms, "candidate": len(actions.labels) > 1, "dose": actions.doses}
    require_columns(plan, [column for column, needed in wanted.items() if needed], table)
    treat = columns.read_complete(plan["treat"], table) if "treat" in plan else np.ones(len(plan))
    if ((treat < 0) | (treat > 1)).any():
        raise ValueError(f"Column 'treat' of the {table} must be true or false, or a probability.")
    acts = treat > 0
    option, dose = np.ones(len(plan), dtype=np.int64), torch.zeros(len(plan), dtype=torch.float64)
    if len(actions.labels) > 1:
        option[acts] += positions(plan["candidate"][acts], actions.labels, "candidate")
    if actions.doses:
        given = columns.read_complete(plan["dose"][acts], table)
        dose[torch.from_numpy(acts)] = actions.doses.encode(given)
    return torch.tensor(treat), torch.from_numpy(option), dose
