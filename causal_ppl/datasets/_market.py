"""Simulated campaign logs whose best policy is known."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy import stats
from scipy.special import expit, softmax

from ._allocation import allocate
from ._economies import DENSE, DEVELOPMENT, RESERVED, SMALL, Economy
from ._surfaces import correlated

MARKETS = tuple(DEVELOPMENT)
RESERVED_MARKETS = tuple(RESERVED)
DENSE_MARKETS = tuple(DENSE)
_ALL = DEVELOPMENT | RESERVED | DENSE | SMALL
_FEATURES = ["f1", "f2", "f3", "f4"]
_ORACLE_DOSES = np.linspace(0, 1, 51)
_CELLS = 2_000_000  # rows × actions held at once
_EXPLORE = 0.25  # share of offers and doses logged at random, so that every action has support


@dataclass(frozen=True, eq=False)
class Market:
    """A log drawn from a named market, with the truth behind it."""

    name: str
    log: pd.DataFrame
    covariates: list[str]
    candidates: pd.DataFrame | None

    @property
    def roles(self) -> dict[str, Any]:
        """The keyword arguments that tell an estimator which column is which."""
        roles: dict[str, Any] = {"treatment": "treated", "covariates": self.covariates}
        if _ALL[self.name].dosed:
            roles["dose"] = "dose"
        if self.candidates is not None:
            roles |= {"candidate": "offer", "candidate_features": list(self.candidates)}
        return roles

    def effects(self, data: pd.DataFrame, plan: pd.DataFrame) -> pd.DataFrame:
        """True effects on revenue and cost of a plan's `treat`, `candidate` and `dose`.

        The plan's rows are matched to `data` by position.
        """
        if len(plan) != len(data):
            raise ValueError(f"The plan has {len(plan)} rows and the data {len(data)}.")
        economy, treat = _ALL[self.name], plan["treat"].to_numpy(bool)
        x, c, d = data[self.covariates].to_numpy(float)[treat].T, np.empty(0), np.empty(0)
        if self.candidates is not None:
            c = self.candidates.loc[plan["candidate"][treat]].to_numpy().T
        if economy.dosed:
            d = plan["dose"][treat].to_numpy(float)
        effects = np.zeros((2, len(data)))
        effects[0, treat], effects[1, treat] = economy.revenue(x, c, d), economy.cost(x, c, d)
        return pd.DataFrame(effects.T, index=data.index, columns=["revenue", "cost"])

    def oracle(self, data: pd.DataFrame, budget: float | None = None) -> tuple[pd.DataFrame, float]:
        """The plan with the most revenue net of cost, and the shadow price of its budget.

        `budget` caps the total expected cost. At price λ each row takes the action with the most
        revenue - (1 + λ) cost, among every candidate and 51 doses.
        """
        dosed = _ALL[self.name].dosed
        doses = _ORACLE_DOSES if dosed else np.zeros(1)
        action, price = allocate(self._every_action(data, doses), budget)
        offer, dose = np.divmod(action, len(doses))
        plan = pd.DataFrame({"treat": action >= 0}, index=data.index)
        if self.candidates is not None:
            plan["candidate"] = np.where(plan.treat, self.candidates.index.to_numpy()[offer], None)
        if dosed:
            plan["dose"] = np.where(plan.treat, doses[dose], np.nan)
        return plan, price

    def _every_action(
        self, data: pd.DataFrame, doses: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        economy, rows = _ALL[self.name], data[self.covariates].to_numpy(float)
        offers = np.empty((1, 0)) if self.candidates is None else self.candidates.to_numpy()
        step = _CELLS // (len(offers) * len(doses))
        for start in range(0, len(rows), step):
            chunk = rows[start : start + step]
            grid = chunk.T[:, :, None, None], offers.T[:, None, :, None], doses
            revenue, cost = (
                np.broadcast_to(f(*grid), (len(chunk), len(offers), len(doses)))
                for f in (economy.revenue, economy.cost)
            )
            yield (revenue - cost).reshape(len(chunk), -1), cost.reshape(len(chunk), -1)


def _catalogue(name: str, size: int) -> pd.DataFrame:
    """A Latin hypercube, so that even a few offers span each feature."""
    rng = np.random.default_rng(zlib.crc32(name.encode()))
    levels = np.linspace(-1.5, 1.5, size)
    ids = pd.Index([f"offer_{j:0{len(str(size - 1))}}" for j in range(size)], name="offer")
    return pd.DataFrame({feature: rng.permutation(levels) for feature in _FEATURES}, index=ids)


def _log_offers(
    rng: Generator, economy: Economy, x: np.ndarray, offers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    chosen, probability = [], []
    for chunk in np.array_split(x, 1 + len(x) * len(offers) // _CELLS):
        p = softmax(economy.offer_logit(chunk.T[:, :, None], offers.T[:, None, :]), axis=1)
        p = (1 - _EXPLORE) * p + _EXPLORE / len(offers)
        chosen.append((p.cumsum(1)[:, :-1] < rng.random((len(chunk), 1))).sum(1))
        probability.append(p[np.arange(len(chunk)), chosen[-1]])
    return np.concatenate(chosen), np.concatenate(probability)


def _log_doses(rng: Generator, economy: Economy, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Doses and their density, or their probability where they are piled on a bound."""
    n, pile = len(x), economy.on_each_bound
    centre = expit(0.8 * x[:, 0] - 0.5 * x[:, 2])
    a, b = 1 + 2 * centre, 3 - 2 * centre
    dose = np.where(rng.random(n) < _EXPLORE, rng.random(n), rng.beta(a, b))
    density = (1 - 2 * pile) * (_EXPLORE + (1 - _EXPLORE) * stats.beta.pdf(dose, a, b))
    u = rng.random(n)
    return np.where(u < 2 * pile, u < pile, dose), np.where(u < 2 * pile, pile, density)


def make_market(name: str, n: int = 50_000, *, random_state: int = 0) -> Market:
    """Draw a campaign log from a named market.

    The name fixes the market and its catalogue, and `random_state` draws the rows.

    >>> market = make_market("smooth", 1000)
    >>> plan, price = market.oracle(market.log, budget=100)
    >>> bool(market.effects(market.log, plan).cost.sum() <= 100)
    True
    """
    if name not in _ALL:
        raise ValueError(f"Unknown market {name!r}. Choose from {list(_ALL)}.")
    economy, rng = _ALL[name], np.random.default_rng(random_state)
    x = correlated(rng, n, economy.n_covariates, rho=0.2)
    covariates = [f"x{j + 1}" for j in range(economy.n_covariates)]
    p_treated = np.clip(expit(economy.treated_logit(x.T)), 0.05, 0.95)
    treated = rng.random(n) < p_treated
    log = pd.DataFrame(x, columns=covariates).assign(treated=treated * 1, p_treated=p_treated)

    candidates = _catalogue(name, economy.n_offers) if economy.n_offers else None
    if candidates is not None:
        offer, p = _log_offers(rng, economy, x, candidates.to_numpy())
        log["offer"] = pd.Series(candidates.index[offer]).where(treated)
        log["p_offer"] = np.where(treated, p, np.nan)
    if economy.dosed:
        log["dose"], log["p_dose"] = np.where(treated, _log_doses(rng, economy, x), np.nan)

    logged = log.rename(columns={"treated": "treat", "offer": "candidate"})
    effects = Market(name, log, covariates, candidates).effects(log, logged)
    mean = economy.base(x.T) + effects.revenue
    revenue = rng.binomial(1, mean) if economy.noise is None else rng.normal(mean, economy.noise)
    log = log.assign(revenue=revenue, cost=effects.cost * rng.gamma(6, 1 / 6, n))
    return Market(name, log, covariates, candidates)
