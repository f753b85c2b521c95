"""Fitting and averaging over a Dask DataFrame, a block at a time."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from causal_ppl.frames import columns
from causal_ppl.frames.blocks import Blocks, is_lazy
from causal_ppl.frames.groups import NUMERIC_LEVELS
from causal_ppl.frames.table import require_columns
from causal_ppl.inference.estimation import further_rows
from causal_ppl.inference.estimation.combining import combined
from causal_ppl.inference.estimation.estimates import Estimates
from causal_ppl.inference.estimation.learner import Models
from causal_ppl.inference.fitted import FittedPolicy
from causal_ppl.queries.analysis import Analysis
from causal_ppl.runtime import default_modes, muted, taking_notes, warn

type Question = Callable[[Analysis, Any], Estimates]


def with_all_rows(analysis: Analysis, blocks: Blocks | None) -> Analysis:
    """A fit on the first block, with the other blocks summed into its weights."""
    if blocks is None:
        return analysis
    training, fitted = analysis.trained, replace(analysis.fitted, row_count=blocks.rows)
    if blocks.count == 1:
        return replace(analysis, training=replace(training, blocks=blocks))
    refits = training.cross_fitted.models if training.cross_fitted else ()
    said = (
        f"Structure was found on a random {len(training.rows.log):,} of {blocks.rows:,} rows. "
        "`average_effect` and `evaluate` use all the rows, and other summaries that sample."
    )
    models = fitted.models
    if any(map(further_rows.has_tables, (models, *refits))) or models.main.chains:
        said += " So do per-row answers, since tables of levels and NUTS cannot be summed."
    else:
        models = _summed(analysis, blocks, refits)
    fitted = replace(fitted, models=models, notes=(*fitted.notes, said))
    if isinstance(fitted, FittedPolicy):
        fitted = replace(fitted, policy=fitted.policy.with_models(models))
    rows = replace(training.rows, offered=blocks.rows)
    return replace(analysis, fitted=fitted, training=replace(training, rows=rows, blocks=blocks))


def _summed(analysis: Analysis, blocks: Blocks, refits: Sequence[Models]) -> Models:
    """Each pair of refits halves the blocks between them, as it did the sample."""
    rng, main = np.random.default_rng(analysis.fitted.seed), analysis.fitted.models
    halves = [rng.permutation(blocks.count) % 2 for _ in refits[::2]]
    takes = np.array([[True] * blocks.count, *(half == k for half in halves for k in (0, 1))])
    work = partial(_sums, analysis.without_rows(), (main, *refits), takes)
    found = blocks.map(work, 1, analysis.schema.roles.columns)
    main, *refits = (
        further_rows.with_sums(own, [b[k] for b in found if k in b], not blocks.split_clusters)
        for k, own in enumerate((main, *refits))
    )
    if not (refits and main.main.refits):
        return main
    return main.with_main(main.main.with_refits([own.main for own in refits]))


@default_modes()
def _sums(
    analysis: Analysis, models: Sequence[Models], takes: np.ndarray, frame: pd.DataFrame, block: int
) -> dict[int, further_rows.Sums]:
    with muted():  # the fit has said what is odd about a sample of these rows
        log = analysis.rows(frame).log
    return {k: further_rows.sums_of(own, log) for k, own in enumerate(models) if takes[k, block]}


def source(analysis: Analysis, data: Any) -> Any:
    """None for the fitted Dask frame itself, which then means the fitted rows."""
    blocks = analysis.training and analysis.training.blocks
    return None if is_lazy(data) and blocks and data._name == blocks.data._name else data


def is_in_blocks(analysis: Analysis, data: Any) -> bool:
    blocks = analysis.training and analysis.training.blocks
    return is_lazy(data) or bool(data is None and blocks and blocks.count > 1)


def answer(
    analysis: Analysis, data: Any, question: Question, by: Any, extra: Sequence[Hashable] = ()
) -> Estimates:
    """`question(analysis, data)`, which for a Dask frame is put to each block.

    It reads the model's columns, those of `by`, and any `extra` ones.
    """
    if not is_in_blocks(analysis, data):
        return question(analysis, data)
    names = [] if by is None else by if isinstance(by, list) else [by]
    if any(isinstance(name, pd.Series) or hasattr(name, "dask") for name in names):
        raise TypeError("With a Dask DataFrame, `by` takes the names of its columns.")
    found, asked = [], analysis.without_rows()
    if data is None:
        training = analysis.trained
        blocks, split = training.blocks, training.holdout
        assert blocks is not None
        _require_levels(training.rows.table, names)
        size = len(training.rows.log) if split is None else int(split.held.sum())
        found.append((question(analysis, None), size))
        asked = asked if split is None else replace(asked, fitted=split.fitted)
    else:
        blocks = Blocks.of(data, analysis.schema.roles)
        asked = asked.logged_under(cluster_ids=blocks.split_clusters)
    require_columns(blocks.data._meta, names)
    work = partial(
        _answered, replace(asked, progress=False), question, names, (blocks.rows, blocks.count)
    )
    results = blocks.map(work, len(found), [*analysis.schema.roles.columns, *names, *extra])
    for message in next((notes for _, notes in results if notes), ()):
        warn(
            message if blocks.count == 1 else f"In one of {blocks.count} blocks of rows: {message}"
        )
    return combined([*found, *(result for result, _ in results)])


def _require_levels(frame: Any, names: list) -> None:
    require_columns(frame, names)
    for name in names:
        if columns.kind_of(frame[name]) != "label" and frame[name].nunique() > NUMERIC_LEVELS:
            raise ValueError(
                f"With a Dask DataFrame, by={name!r} needs labels, or at most {NUMERIC_LEVELS} "
                "numbers. Cut it into groups first."
            )


@default_modes()
def _answered(
    analysis: Analysis,
    question: Question,
    names: list,
    size: tuple[int, int],
    frame: pd.DataFrame,
    block: int,
) -> tuple[tuple[Estimates, int], list[str]]:
    _require_levels(frame, names)
    with muted(), taking_notes() as notes:
        rows = analysis.rows(frame)
        rows = replace(rows, offered=size[0]) if size[1] > 1 else rows
        return (question(analysis, rows), len(rows.log)), notes
