"""Muon for convolutions, by the rule of `optax.contrib.muon`.

PyTorch's own takes only matrices, and works in bfloat16, which most CPUs must emulate. Optax's
would put the contender on JAX, whose convolutions are slower on a CPU.
"""

import torch


def orthogonalized(matrix):
    """Five Newton-Schulz steps, which take every singular value near 1."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    x = matrix / (matrix.norm() + 1e-8)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, kernels, lr, momentum, weight_decay):
        super().__init__(kernels, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for kernel in group["params"]:
                direction = self._nesterov(kernel, group["momentum"])
                update = orthogonalized(direction.flatten(1))
                scale = max(1, len(update) / update.shape[1]) ** 0.5
                kernel.mul_(1 - group["lr"] * group["weight_decay"])
                kernel.sub_(update.reshape(kernel.shape), alpha=group["lr"] * scale)

    def _nesterov(self, kernel, beta):
        """The average gradient one step ahead, corrected for its start at zero."""
        state = self.state[kernel]
        if not state:
            state.update(steps=0, average=torch.zeros_like(kernel))
        state["steps"] += 1
        steps, average = state["steps"], state["average"].lerp_(kernel.grad, 1 - beta)
        ahead = average * (beta / (1 - beta ** (steps + 1)))
        return ahead.add_(kernel.grad, alpha=(1 - beta) / (1 - beta**steps))
