"""Reading an instrument. The log holds it as the arm, and take-up as a second outcome."""

from collections.abc import Hashable
from dataclasses import replace

import pandas as pd

from causal_ppl.frames import columns
from causal_ppl.frames.actions import Arms, positions
from causal_ppl.frames.schema import Roles
from causal_ppl.frames.table import as_frame, listing


def instrumented(roles: Roles, table: object, instrument: Hashable) -> Roles:
    """A 0/1 instrument's control is 0. Any other's is the value under which fewer are treated."""
    if roles.follow_ups or roles.missing_at_random:
        raise ValueError("`instrument` cannot be combined with censored or missing outcomes.")
    if instrument in (*roles.covariates, *roles.outcomes, roles.treatment):
        raise ValueError(f"Column {instrument!r} is the instrument, so it can have no other role.")
    name, control = roles.treatment, roles.control
    roles = replace(roles, treatment=instrument, outcomes=(*roles.outcomes, name))
    frame = as_frame(table, roles.columns)
    frame = frame[roles.usable_rows(frame)]
    for role, column in ("instrument", instrument), ("treatment", name):
        codes, labels = columns.read_labels(frame[column])
        columns.refuse_missing(column, codes < 0, role)
        if len(labels) != 2:
            raise ValueError(
                f"With an instrument, the {role} needs two values, but {column!r} has "
                f"{len(labels):,}: {listing(labels, 5)}. Recode it."
            )
    take_up = Arms.learn(frame[name], control)
    codes, labels = columns.read_labels(frame[instrument])
    rates = pd.Series(positions(frame[name], take_up.labels, "arm")).groupby(codes).mean()
    is_flag = set(map(columns.level_key, labels)) == {"0", "1"}
    return replace(roles, control=None if is_flag else labels[rates.argmin()], take_up=take_up)
