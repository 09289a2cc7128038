"""The stated baseline: whitening as a competent user would write it, differentiated by the tape."""

import keras
from keras import ops


class PlainWhitening(keras.layers.Layer):
    """Transposes to (groups, g, m) and batches the products over the groups. It has no guards."""

    def __init__(self, axis=-1, *, method, group_size, epsilon=1e-3, momentum=0.9, **kwargs):
        super().__init__(**kwargs)
        self.axis, self.method, self.group_size = axis, method, group_size
        self.epsilon, self.momentum = epsilon, momentum

    def build(self, shape):
        features = shape[self.axis]
        size = min(self.group_size or features, features)
        count, last = divmod(features, size)
        self.parts = [(count, size), (1, last)] if last else [(count, size)]
        self.gamma = self.add_weight(shape=(features, 1), initializer="ones")
        self.beta = self.add_weight(shape=(features, 1), initializer="zeros")
        self.means = [self._statistic(ops.zeros((n, g, 1))) for n, g in self.parts]
        self.matrices = [self._statistic(ops.tile(ops.eye(g), (n, 1, 1))) for n, g in self.parts]

    def _statistic(self, value):
        return self.add_weight(
            shape=value.shape, initializer=lambda *_, **__: value, trainable=False
        )

    def call(self, x, training=False):
        rank = len(x.shape)
        if self.axis % rank == rank - 1:
            columns = ops.transpose(ops.reshape(x, (-1, x.shape[-1])))
        else:
            columns = ops.reshape(ops.moveaxis(x, self.axis, 0), (x.shape[self.axis], -1))
        if len(self.parts) == 1:
            y = self._whiten(columns, 0, training)
        else:
            parts = ops.split(columns, [columns.shape[0] - self.parts[1][1]])
            y = ops.concatenate([self._whiten(p, i, training) for i, p in enumerate(parts)])
        y = y * self.gamma + self.beta
        if self.axis % rank == rank - 1:
            return ops.reshape(ops.transpose(y), x.shape)
        others = [n for i, n in enumerate(x.shape) if i != self.axis % rank]
        return ops.moveaxis(ops.reshape(y, (-1, *others)), 0, self.axis)

    def _whiten(self, columns, index, training):
        count, size = self.parts[index]
        x = ops.reshape(columns, (count, size, -1))
        mean = ops.mean(x, axis=-1, keepdims=True) if training else self.means[index]
        centered, whitening = x - mean, self.matrices[index]
        if training:
            covariance = ops.matmul(centered, ops.swapaxes(centered, 1, 2)) / x.shape[-1]
            whitening = self._matrix(covariance + self.epsilon * ops.eye(size))
            for moving, new in ((self.means[index], mean), (self.matrices[index], whitening)):
                moving.assign(self.momentum * moving + (1 - self.momentum) * new)
        return ops.reshape(ops.matmul(whitening, centered), columns.shape)

    def _matrix(self, covariance):
        identity = ops.broadcast_to(ops.eye(covariance.shape[-1]), covariance.shape)
        if self.method == "cholesky":
            return ops.solve_triangular(ops.cholesky(covariance), identity, lower=True)
        if self.method == "zca":
            values, vectors = ops.eigh(covariance)
            return ops.matmul(vectors * ops.rsqrt(values)[:, None, :], ops.swapaxes(vectors, 1, 2))
        trace = ops.sum(covariance * identity, axis=(1, 2), keepdims=True)
        normalized, p = covariance / trace, identity
        for _ in range(5):
            p = 1.5 * p - 0.5 * (p @ p @ p @ normalized)
        return p * ops.rsqrt(trace)
