"""Deciding one row at posted prices, by a recording of the calls that decide a table."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from causal_ppl import tracing
from causal_ppl.frames import known
from causal_ppl.frames.log import Log
from causal_ppl.frames.single_rows import RowEncoder, Unusual, key, number
from causal_ppl.inference.policy.allocation.posted_prices import NEAR, PostedPrices, drawn
from causal_ppl.queries.requests import Campaign

PROBES = 4  # made-up rows, on which a recording must agree with the calls themselves


class LiveRows:
    def __init__(self, campaign: Campaign, posted: PostedPrices) -> None:
        self.campaign, self.posted, self.tables = campaign, posted, campaign.tables
        schema, allocator = campaign.analysis.schema, campaign.allocator
        self.decision, covariates = allocator.decision, schema.acting_covariates
        self.encoder = RowEncoder(covariates, schema.groupings, self._used_groupings())
        self.costs = [(k, c) for k, c in enumerate(schema.roles.costs) if isinstance(c, str)]
        constants = [0.0 if isinstance(cost, str) else cost for cost in schema.roles.costs]
        self.charges = known.read_charges(pd.DataFrame(index=[0]), constants).numpy()
        self.quotas = [
            (quota.source, {key(label): place for place, label in enumerate(quota.labels)})
            for quota in allocator.limits.quotas
        ]
        self.doses = self.tables.decoded(allocator.action_set.doses)
        self.run = self._recorded(len(covariates.features))

    def _used_groupings(self) -> set[int]:
        models, count = (
            self.decision.value_model.models,
            len(self.campaign.analysis.schema.groupings),
        )
        mixtures = [own for own in (models.logging.arm, *models.outcomes) if own is not None]
        programs = [part.program for mixture in mixtures for part in mixture.components]
        tables = [*models.logging.traits, *(t for p in programs for t in p.tables.values())]
        return {count + place for table in tables for place in table.settings["places"]}

    def _tables(
        self, x: Tensor, levels: Tensor, charges: Tensor, groups: Tensor, eligible: Tensor
    ) -> tuple:
        analysis, allocator = self.campaign.analysis, self.campaign.allocator
        subjects: Log = analysis.schema.subjects(x)
        levels_read = None if subjects.levels is None else levels
        subjects = replace(subjects, levels=levels_read, charges=charges, groups=groups)
        if self.campaign.restrictions.eligible is not None:
            subjects = replace(subjects, eligible=eligible)
        values, utilities = next(allocator.valued(subjects))
        net_value = self.posted.net_value(allocator, values, utilities(self.posted.net))
        return net_value, values.option, values.effects, values.familiar & analysis.in_region(x)

    def _recorded(self, width: int) -> Callable[..., tuple]:
        rng = np.random.default_rng(0)

        def probe() -> list[Tensor]:
            arrays = [
                rng.normal(0, 0.7, (1, width)).astype(np.float32),
                rng.integers(2, size=(1, self.encoder.count), dtype=np.int32),
                self.charges * rng.random(),
                rng.integers(-1, 1, (1, len(self.quotas))),
                np.ones((1, 1), dtype=bool),
            ]
            return [*map(torch.from_numpy, arrays)]

        run = tracing.recorded(self._tables, *probe())
        for inputs in (probe() for _ in range(PROBES)):
            try:
                pairs = zip(run(*inputs), self._tables(*inputs), strict=True) if run else ()
                if not all(torch.allclose(new, old, 1e-4, 1e-4) for new, old in pairs):
                    return self._tables
            except tracing.Diverged:
                continue
        return run or self._tables

    def decide(
        self, row: Mapping[Hashable, Any], index: pd.Index, label: np.ndarray
    ) -> pd.DataFrame:
        """Raises `Unusual` where the row needs the checks that a table gets."""
        try:
            x, levels, in_range = self.encoder.encode(row)
            charges, name = self.charges.copy(), self.campaign.restrictions.eligible
            for k, column in self.costs:
                charges[0, k] = number(row[column])
            groups = np.array([[own.get(key(row[c]), -1) for c, own in self.quotas]], dtype=int)
            flag = 1.0 if name is None else number(row[name])
        except KeyError:
            raise Unusual from None
        if flag not in (0, 1) or not np.isfinite(charges).all():
            raise Unusual
        inputs = x, levels, charges, groups, np.array([[flag == 1]])
        try:
            with torch.inference_mode(), torch.autocast("cpu", enabled=False):
                found = self.run(*map(torch.from_numpy, inputs))
        except tracing.Diverged:
            raise Unusual from None
        net_value, options, effects, familiar = (part.numpy() for part in found)
        if (everyone := self.decision.value_model.treats_everyone) and not flag:
            raise Unusual
        place, best = net_value.argmax(1), net_value.max(1)
        treat = best > 0
        if (net_value > best - 2 * NEAR).sum() > 1 or abs(best) < 2 * NEAR or everyone:
            place, treat = drawn(net_value, self.posted.lots(x, label), self.decision)
        slot, dose = divmod(place, len(self.doses))
        possible = net_value[0, place] > -np.inf
        own = effects[:, 0, slot, dose].T.astype(float) * possible
        plan = treat, possible, options[0, slot], own, familiar & in_range
        return self.tables.of_arrays(index, self.posted.gradient.numpy(), self.doses[dose], *plan)
