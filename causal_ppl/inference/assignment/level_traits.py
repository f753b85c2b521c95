"""What each level usually got, as columns for the models of candidates and doses."""

import math

import numpy as np
import torch
from torch import Tensor

from causal_ppl.frames.log import Inputs, Log
from causal_ppl.inference.search import level_screening
from causal_ppl.inference.search.level_fitting import table_of
from causal_ppl.inference.search.level_screening import FALSE_ALARMS, Between
from causal_ppl.models.levels import Levels

MOST_TRAITS = 20


def learn_traits(treated: Log) -> tuple[tuple[Levels, ...], Tensor]:
    """A table of shrunk means for each part of the action that differs between unflagged levels.

    Also returns the covariates beside those means, each row's without its own action.
    """
    terms = [t for t in level_screening.single_terms(treated) if not t.is_flagged(treated)]
    parts = level_screening.action_summaries(treated).cpu().numpy() if terms else ()
    found = [
        (test, term, codes, (part - part.mean()) / part.std())
        for term in terms
        for codes in [term.codes(treated)]
        for part in parts
        if (test := Between.of(codes, part)).p_value < FALSE_ALARMS / len(terms) / len(parts)
    ]
    tables, columns = [], [treated.x]
    for test, term, codes, part in sorted(found, key=lambda item: -item[0].share)[:MOST_TRAITS]:
        known, size = codes > 0, math.prod(term.sizes(treated))
        share, sums = min(test.share, 0.99), np.bincount(codes, known * part, size)
        counts = np.bincount(codes, known, size) + (1 - share) / share  # the prior counts as rows
        scale = share**-0.5
        tables.append(table_of(term, treated, codes, scale * sums / counts, 1 / counts, 0.0))
        others = np.where(known, (sums[codes] - part) / (counts[codes] - known), 0.0)
        columns.append(treated.x.new_tensor(scale * others))
    return tuple(tables), torch.column_stack(columns)


def with_traits(log: Log, tables: tuple[Levels, ...]) -> Tensor:
    if not tables or log.levels is None:
        return log.x
    codes = Inputs(log.levels.to(log.x), log.x[:, :0])
    return torch.column_stack([log.x, *(table.compute({}, codes) for table in tables)])
