"""A fitted policy as a Pyro model."""

import numpy as np
from pyro.nn import PyroModule

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.trained_policy import TrainedPolicy, experience_of, training_rows
from causal_ppl.inference.policy.training import Experience, objective_of


class PolicyModel(PyroModule):
    """A fitted policy's policy as a Pyro model of logged rows; by default the fitted ones.

    Its sites are the policy's weights, and the factor `objective`. `params` has the fitted values.
    """

    def __init__(self, trained: TrainedPolicy, log: Log | None) -> None:
        super().__init__()
        self.trained, self.log = trained, log
        self.params = {f"policy_{key}": value for key, value in trained.decision.params.items()}
        self._prepared: tuple[Log, Experience] | None = None

    def forward(self, log: Log | None = None) -> None:
        log, trained = self.log if log is None else log, self.trained
        if log is None:
            raise ValueError("A loaded model holds no rows. Call it with `estimator.encode(data)`.")
        decision, action_set = trained.decision, trained.action_set
        if self._prepared is None or self._prepared[0] is not log:
            rows = training_rows(log, action_set, np.random.default_rng(0))
            self._prepared = (
                log,
                experience_of(decision, action_set, trained.models, rows, trained.columns),
            )
        experience, gradient = self._prepared[1], decision.usual_gradient
        reward = objective_of(decision, experience, gradient, len(experience.weight))
        decision.policy(decision.choice(experience.action_values, action_set, gradient), reward)
