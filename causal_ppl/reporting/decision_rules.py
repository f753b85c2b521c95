"""A policy as a short list of rules."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames.bins import Bins
from causal_ppl.frames.table import as_frame, plain, require_columns
from causal_ppl.inference.policy.trees import nodes
from causal_ppl.reporting import conditions, pages, sql
from causal_ppl.reporting.findings import figure, label, percent


@dataclass(frozen=True, repr=False, eq=False)
class DecisionRules:
    """What `CTPM.rules` returns: a decision tree on the raw columns.

    Attributes:
        table: A row per leaf: its `rule` and action, its `rows` and `share`, and the gain in the
            objective for each of its subjects, as `predicted` and on held-out rows.
        value: Like `evaluate`'s table, for `rules`, `learned` and `learned - rules`. It is None,
            and the leaves have no held-out gain, if the data had no outcomes.
        note: Which policy the rules summarise, and on which rows they were valued.
    """

    table: pd.DataFrame
    value: pd.DataFrame | None
    note: str
    _bins: Sequence[Bins]
    _tree: nodes.Tree
    _actions: pd.DataFrame  # apart from `table`, which the caller may change
    _has_choice: bool = True  # of candidates or arms

    def recommend(self, data: Any) -> pd.DataFrame:
        """`treat`, `candidate` and `dose` on the index of `data`. Only tested columns are read."""
        tested = {column for own in nodes.conditions(self._tree) for column in own}
        frame = as_frame(data, names := [self._bins[column].source for column in tested])
        require_columns(frame, names)
        codes = np.zeros((len(self._bins), len(frame)), dtype=np.int16)
        for column, name in zip(tested, names, strict=True):
            codes[column] = self._bins[column].codes(frame[name])
        return self._actions.iloc[nodes.leaf_of(self._tree, codes)].set_axis(frame.index)

    def to_sql(self, table: str | Sequence[str], *, keep: Sequence[Hashable] = ()) -> str:
        """One `SELECT` that gives `treat`, `candidate` and `dose` for each row of a table.

        Args:
            table: Its name, or a tuple such as `(schema, table)`.
            keep: Columns to pass through, such as an id.
        """
        tests = (conditions.as_sql(self._bins, own) for own in nodes.conditions(self._tree))
        rows = self._actions.astype(object).itertuples(index=False)
        leaves = [
            (test, *(None if pd.isna(part) else plain(part) for part in row))
            for test, row in zip(tests, rows, strict=True)
        ]
        return sql.decisions(table, leaves, keep)

    def _summary(self) -> list[str]:
        if self.value is None:
            return [self.note]
        rows = self.value.xs("objective", level="quantity")
        ours, full = (
            f"{figure(row.estimate)} ({figure(row.lower)} to {figure(row.upper)})"
            for row in (rows.loc["rules"], rows.loc["learned"])
        )
        return [f"The rules' objective is {ours}, and the full policy's {full}.", self.note]

    def __repr__(self) -> str:
        lines = []
        for row in self.table.itertuples():
            size = f"{percent(row.share)} of rows"
            if row.treat and self.value is not None:
                size += f", each gaining {figure(row.estimate)}"
                size += f" ({figure(row.lower)} to {figure(row.upper)})"
            lines += [f"{row.Index}. {row.rule}", f"   {self._action(row)}: {size}"]
        return "\n".join([*lines, *self._summary()])

    def _repr_html_(self) -> str:
        return pages.card("Decision rules", {}, (), repr(self))

    def _action(self, row: Any) -> str:
        parts = [f"with {row.candidate}"] * self._has_choice
        parts += [] if pd.isna(row.dose) else [f"at a dose of {label(row.dose)}"]
        return " ".join(["treat", *parts]) if row.treat else "do not treat"
