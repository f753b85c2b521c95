"""Reading the costs of options, and plans that a user wrote."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl.frames import columns
from causal_ppl.frames.actions import Actions, positions
from causal_ppl.frames.rows import Rows
from causal_ppl.frames.table import as_frame, as_table, listing, present, require_columns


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


def read_plan(name: str, plan: Any, rows: Rows, actions: Actions) -> tuple[Tensor, Tensor, Tensor]:
    """A frame like `recommend`'s, as the treat, option and dose of each row of the log."""
    wanted = {"treat": actions.arms, "candidate": len(actions.labels) > 1, "dose": actions.doses}
    plan, table = as_table(plan, f"compare[{name!r}]"), f"plan {name!r}"
    plan = as_frame(plan, present(plan, wanted))
    index, keep = rows.index, rows.keep
    if not plan.index.equals(index):
        if plan.index.has_duplicates or not index[keep].isin(plan.index).all():
            raise ValueError(
                f"The {table} must have one row for each row of the data, on its index."
            )
        plan = plan.reindex(index)
    plan = plan[keep]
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
    # Copies of a row get their mean chance, of the action of one that is treated.
    place = rows.place[keep]
    chosen = np.lexsort((dose.numpy(), option, acts, place))[np.bincount(place).cumsum() - 1]
    chance = np.bincount(place, treat) / np.bincount(place)
    return torch.from_numpy(chance), torch.from_numpy(option[chosen]), dose[chosen]
