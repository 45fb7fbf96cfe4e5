"""An objective of your own: a focal loss, in which the tokens that the model already knows count for less.

vloom train configs/starter.yaml train.objective=examples/focal_loss.py:Focal train.objective_params.gamma=2
"""

import m4


class Focal(m4.Objective):
    def __init__(self, gamma=2.0):
        self.gamma = gamma

    def loss(self, policy, batch):
        logprobs = policy.logprobs(batch)
        return -((1 - logprobs.exp()) ** self.gamma * logprobs).sum()
