"""Libraries and devices that are not at hand, mocked by what their documents say of them."""

from types import SimpleNamespace

import array_api_compat
import array_api_strict
import numpy as np
import pytest
import torch

import bwref
from bwref._arrays.namespaces.torch import TorchNamespace
from bwref.internal import Namespace, namespace_of
from tests.support import oracle
from tests.support.oracle import METHODS, assert_close


def test_mps_decomposes_on_the_cpu(monkeypatch):
    class OnMps(torch.Tensor):
        def cpu(self):
            return self.as_subclass(torch.Tensor)

    def refusing(function):
        def checked(x):
            if isinstance(x, OnMps):
                raise NotImplementedError("not implemented for the MPS device")
            return function(x)

        return checked

    for name in ("eigh", "eigvalsh"):
        monkeypatch.setattr(torch.linalg, name, refusing(getattr(torch.linalg, name)))
    xp, matrix = (
        TorchNamespace(torch.device("mps")),
        torch.tensor([[2.0, 1], [1, 2]]).as_subclass(OnMps),
    )
    for values in (xp.eigh(matrix)[0], xp.eigvalsh(matrix)):
        assert values.tolist() == pytest.approx([1, 3])


@pytest.mark.parametrize("method", METHODS)
def test_float32_stays_where_a_python_number_beside_a_scalar_is_float64(rng, method, monkeypatch):
    def where(self, condition, a, b):  # as in NumPy 1.26
        chosen = np.where(condition, a, b)
        widens = np.ndim(a) == np.ndim(b) == 0 and float in (type(a), type(b))
        return chosen.astype(np.float64) if widens else chosen

    monkeypatch.setattr(Namespace, "where", where, raising=False)
    x, estimator = rng.normal(size=(30, 4)).astype("float32"), bwref.RunningEstimator(method)
    results = [
        *estimator.update(estimator.init(x), x),
        *bwref.moments(x).merge(bwref.moments(x))[1:],
    ]
    assert [result.dtype for result in results] == ["float32"] * 4


def test_a_cholesky_that_gives_nan_and_does_not_raise(monkeypatch):
    cholesky = np.linalg.cholesky

    def as_in_cupy(matrices):
        definite = np.linalg.eigvalsh(matrices)[..., :1, None] > 0
        return np.where(definite, cholesky(np.where(definite, matrices, np.eye(2))), np.nan)

    monkeypatch.setattr(namespace_of(np.eye(2)).linalg, "cholesky", as_in_cupy)
    with pytest.raises(ValueError, match="must be symmetric and positive semi-definite"):
        bwref.whitening_matrix([[1, 2], [2, 1]], "zca")
    assert np.isfinite(bwref.whitening_matrix(np.ones((2, 2)), "cholesky")).all()


def test_a_cupy_array_is_copied_to_main_memory(monkeypatch):
    def refuse(*_, **__):
        raise BufferError("Unsupported device in DLTensor.")

    on_gpu = SimpleNamespace(get=lambda: np.arange(3), __dlpack__=refuse)
    monkeypatch.setattr(array_api_compat, "is_cupy_array", lambda x: x is on_gpu)
    assert namespace_of(np.eye(2)).to_numpy(on_gpu).tolist() == [0, 1, 2]


def test_snd_needs_no_int64(rng, monkeypatch):
    take, info = array_api_strict.take, type(array_api_strict.__array_namespace_info__())

    def take_by_int32(x, indices, axis):
        assert indices.dtype == array_api_strict.int32
        return take(x, indices, axis=axis)

    monkeypatch.setattr(array_api_strict, "take", take_by_int32)
    monkeypatch.setattr(
        info, "default_dtypes", lambda *_, **__: {"indexing": array_api_strict.int32}
    )
    x, sizes = (
        oracle.correlated(rng, (40, 3)),
        {"batch_size": 8, "num_batches": 3, "num_samples": 2, "rng": 0},
    )
    expected = bwref.snd(x, lambda batch: oracle.whiten(batch, "zca"), **sizes)
    assert_close(bwref.snd(array_api_strict.asarray(x), "zca", **sizes), expected, 1e-9)


def test_integers_become_the_default_floating_point_of_their_device(rng):
    devices = array_api_strict.__array_namespace_info__().devices()
    values = rng.integers(10, size=(30, 3))
    for device in devices:
        x = array_api_strict.asarray(values.tolist(), device=device)
        usual = array_api_strict.asarray(0.0, device=device).dtype
        for y in (bwref.whiten(x, "zca", epsilon=0), bwref.fit_whitening(x).apply(x)):
            assert (y.dtype, y.device) == (usual, device)
            entries = [float(y[index]) for index in np.ndindex(values.shape)]
            assert_close(
                np.reshape(entries, values.shape), oracle.whiten(values, "zca", epsilon=0), 1e-5
            )
