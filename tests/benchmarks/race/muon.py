"""Muon for convolutions, by the rule of `optax.contrib.muon`. Keras's own takes only matrices."""

import keras
from keras import ops


def orthogonalized(matrix):
    """Five Newton-Schulz steps, which take every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return ops.transpose(orthogonalized(ops.transpose(matrix)))
    x = matrix / (ops.norm(matrix) + 1e-8)
    for _ in range(5):
        gram = x @ ops.transpose(x)
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


class Muon(keras.optimizers.Adam):
    """Muon for the kernels of 2-D convolutions, with the momentum ``beta_1``. Adam for the rest."""

    def update_step(self, gradient, variable, learning_rate):
        if len(variable.shape) != 4:
            super().update_step(gradient, variable, learning_rate)
            return
        direction = ops.reshape(self._nesterov(gradient, variable), (-1, variable.shape[-1]))
        inputs, outputs = direction.shape
        update = orthogonalized(direction) * max(1, outputs / inputs) ** 0.5
        self.assign_sub(variable, learning_rate * ops.reshape(update, variable.shape))

    def _nesterov(self, gradient, variable):
        """The average gradient one step ahead, corrected for its start at zero."""
        beta, steps = self.beta_1, ops.cast(self.iterations + 1, "float32")
        average = self._momentums[self._get_variable_index(variable)]
        self.assign(average, beta * average + (1 - beta) * gradient)
        ahead = average * (beta / (1 - beta ** (steps + 1)))
        return ahead + gradient * ((1 - beta) / (1 - beta**steps))
