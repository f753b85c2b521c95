"""A fitted policy as a Pyro model."""

import numpy as np
from pyro.nn import PyroModule

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.trained_policy import Strategy, experience_of, training_rows
from causal_ppl.inference.policy.training import Experience, objective_of


class PolicyModel(PyroModule):
    """A fitted strategy's policy as a Pyro model of logged rows; by default the fitted ones.

    Its sites are the policy's weights, and the factor `objective`. `params` has the fitted values.
    """

    def __init__(self, strategy: Strategy, log: Log | None) -> None:
        super().__init__()
        self.strategy, self.log = strategy, log
        self.params = {f"policy_{key}": value for key, value in strategy.decider.params.items()}
        self._prepared: tuple[Log, Experience] | None = None

    def forward(self, log: Log | None = None) -> None:
        log, strategy = self.log if log is None else log, self.strategy
        if log is None:
            raise ValueError("A loaded model holds no rows. Call it with `estimator.encode(data)`.")
        decider, offer = strategy.decider, strategy.offer
        if self._prepared is None or self._prepared[0] is not log:
            rows = training_rows(log, offer, np.random.default_rng(0))
            self._prepared = (
                log,
                experience_of(decider, offer, strategy.models, rows, strategy.columns),
            )
        experience, worth = self._prepared[1], decider.usual_worth
        reward = objective_of(decider, experience, worth, len(experience.weight))
        decider.policy(decider.choice(experience.menu, offer, worth), reward)
