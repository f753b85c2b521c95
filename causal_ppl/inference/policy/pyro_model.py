"""A fitted policy as a Pyro model."""

from dataclasses import replace

from pyro.nn import PyroModule

from causal_ppl.frames.log import Log
from causal_ppl.inference.policy.experience import Experience, Recorder
from causal_ppl.inference.policy.trained_policy import TrainedPolicy
from causal_ppl.inference.policy.training import Trainer, reward_of

MOST_CELLS = 4_000_000  # of subjects by actions, in one call


class PolicyModel(PyroModule):
    """A fitted policy as a Pyro model of logged rows; by default the fitted ones.

    Its sites are the policy's weights, and the factor `objective`. `params` has the fitted values.
    """

    def __init__(self, trained: TrainedPolicy, log: Log | None) -> None:
        super().__init__()
        self.trained, self.log = trained, log
        self.params = {f"policy_{key}": value for key, value in trained.decision.params.items()}
        self._prepared: tuple[Log, Experience, float] | None = None

    def forward(self, log: Log | None = None) -> None:
        log, trained = self.log if log is None else log, self.trained
        if log is None:
            raise ValueError("A loaded model holds no rows. Call it with `estimator.encode(data)`.")
        decision, action_set = trained.decision, trained.action_set
        decision = replace(decision, usual_gradient=decision.training_gradient)
        if self._prepared is None or self._prepared[0] is not log:
            doubly_robust = decision.model_weight > 0
            recorder = Recorder(decision, action_set, trained.columns, doubly_robust)
            most = MOST_CELLS // decision.value_model.actions(action_set)
            rows = recorder(log[:most], trained.models)
            noise = Trainer(action_set, doubly_robust).noise(decision, rows)
            self._prepared = log, rows, noise
        _, rows, noise = self._prepared
        decision.policy(
            rows.choice(decision, action_set), reward_of(decision, rows, len(rows), noise)
        )
