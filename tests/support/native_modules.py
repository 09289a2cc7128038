"""What the PyTorch and the Flax module must both do. Each suite subclasses `Contract`."""

import warnings

import hypothesis
import numpy as np
import pytest
import scipy.linalg
from hypothesis import strategies as st

from tests.support import oracle, random_layers
from tests.support.hard_inputs import EPSILON, FOR_WRAPPERS, HARMLESS, randn
from tests.support.oracle import DEFAULT, ESTIMATES, assert_close


@pytest.mark.filterwarnings("ignore:A batch of")
class Contract:
    """A subclass has these, with NumPy on both ends and Flax's names for the arguments.

    - ``make(features, dtype="float32", **arguments)``, whose feature axis is by default the last;
    - ``run(module, x, dy=None, training=True, mask=None) -> (y, dx, [d_weight, d_bias])``;
    - ``statistics(module)``, ``set_recovery(module, weight, bias)``, and a scope ``float64()``;
    - ``wide``: whether float32 is decomposed in float64.
    """

    examples = 40

    def whitener(self, unchanged):
        def whiten(x, dy=None):
            module = self.make(x.shape[1], epsilon=EPSILON)
            before = self.statistics(module)
            y, dx, d_weights = self.run(module, x.astype("float32"), dy)
            assert not np.isfinite(y).all() or all(np.isfinite(each).all() for each in d_weights)
            assert all(np.isfinite(each).all() for each in self.statistics(module))
            if unchanged:
                np.testing.assert_equal(self.statistics(module), before)
            return y, dx

        return whiten

    @pytest.mark.parametrize(
        ("method", "estimate"),
        [
            *[("zca", "whitening"), ("cholesky", "covariance")],
            *[("itn", "covariance"), ("pca", "whitening")],
        ],
    )
    def test_the_authors_layers(self, method, estimate):
        stored = oracle.authors()
        settings = {x: stored[x] for x in ("group_size", "epsilon", "iterations", "momentum")}
        with self.float64():
            module = self.make(10, "float64", method=method, estimate=estimate, **settings)
            [(y, dx, _), *_] = [self.run(module, x, stored["dy"]) for x in stored["batches"]]
            held_out = self.run(module, stored["held_out"], training=False)[0]
        if method == "pca":
            assert_close(y * np.sign(np.sum(y * stored["pca_y"], axis=0)), stored["pca_y"], 1e-9)
        else:
            assert_close(y, stored[f"{method}_y"], 1e-9)
            assert_close(dx, stored[f"{method}_dx"], 1e-9)
            assert_close(held_out, stored[f"{method}_{estimate}_inference"], 1e-9)

    def test_any_settings_run_algorithm_1(self):
        @hypothesis.settings(max_examples=self.examples)
        @hypothesis.given(
            random_layers.generators, st.integers(1, 20), random_layers.batch_settings
        )
        def check(rng, features, chosen):
            module = self.make(features, momentum=0.5, **chosen)
            random_layers.assert_runs_algorithm_1(
                rng,
                features,
                chosen,
                train=lambda x, dy: self.run(module, x, dy)[:2],
                infer=lambda x: self.run(module, x, training=False)[0],
            )

        check()

    @pytest.mark.parametrize("check", FOR_WRAPPERS)
    def test_hard_input(self, check):
        check(self.whitener(unchanged=check in HARMLESS), DEFAULT, self.wide, None)

    @pytest.mark.parametrize(
        ("method", "recovery", "shape", "axis"),
        [
            (DEFAULT, "scale_shift", (40, 10), -1),
            ("zca", "coloring", (9, 10, 5), 1),
            ("cholesky", "scale_shift", (4, 10, 5, 4), 1),
            ("pca", "coloring", (4, 5, 3, 10), -1),
            ("bn", "coloring", (3, 10, 2, 3, 4), 1),
            ("itn", "coloring", (3, 2, 10, 7), -2),
            (DEFAULT, "group_coloring", (9, 10, 5), 1),
        ],
    )
    def test_values_and_gradients(self, rng, method, recovery, shape, axis):
        x, dy = oracle.correlated(rng, shape, axis).astype("float32"), rng.normal(size=shape)
        size = {"scale_shift": 10, "group_coloring": (3, 4, 4), "coloring": (10, 10)}[recovery]
        gamma, beta = rng.normal(size=size), rng.normal(size=10)
        module = self.make(10, method=method, recovery=recovery, axis=axis, group_size=4)
        self.set_recovery(module, gamma, beta)
        y, dx, d_weights = self.run(module, x, dy)
        point = {"x": x, "gamma": gamma, "beta": beta}

        def expected(**changed):
            return oracle.layer(method=method, axis=axis, group_size=4, **point | changed)

        assert_close(y, expected(), 1e-4)
        for (name, value), gradient in zip(point.items(), [dx, *d_weights], strict=True):
            loss = lambda value, name=name: np.sum(dy * expected(**{name: value}))  # noqa: E731
            oracle.assert_gradient(gradient, loss, value, 1e-3)

    @pytest.mark.parametrize("estimate", ESTIMATES)
    def test_two_calls_move_the_statistics_and_inference_leaves_them(self, rng, estimate):
        module = self.make(4, method="zca", momentum=0.75, estimate=estimate)
        *batches, x, dy = (oracle.correlated(rng, (30, 4)).astype("float32") for _ in range(4))
        mean, matrix = np.zeros(4), np.eye(4)
        for batch in batches:
            self.run(module, batch)
            new = oracle.covariance_of(batch) + 1e-3 * np.eye(4)
            new = new if estimate == "covariance" else oracle.whitening_matrix(new, "zca")
            mean, matrix = 0.75 * mean + 0.25 * batch.mean(0), 0.75 * matrix + 0.25 * new
        y, dx, _ = self.run(module, x, dy, training=False)
        for pair in zip(self.statistics(module), [mean, matrix[None]], strict=True):
            assert_close(*pair, 1e-5)
        whitening = (
            matrix if estimate == "whitening" else scipy.linalg.inv(scipy.linalg.sqrtm(matrix))
        )
        assert_close(y, (x - mean) @ whitening.T, 1e-4)
        assert_close(dx, dy @ whitening, 1e-4)

    def test_the_default_average_follows_its_rule(self, rng):
        module, batches = self.make(10, group_size=4), oracle.drifting(rng, [24] * 6 + [5, 24], 10)
        for batch in batches:
            self.run(module, batch.astype("float32"))
        expected = oracle.steered_average(batches, DEFAULT, 4, shrinkage="auto")[-1]
        oracle.assert_state(*self.statistics(module), expected, 1e-4)

    @pytest.mark.parametrize("axis", [1, -1])
    def test_a_mask_leaves_samples_out(self, rng, axis):
        x, dy = oracle.correlated(rng, (9, 7, 4)).astype("float32"), rng.normal(size=(9, 7, 4))
        mask = rng.random((9, 7)) < 0.7
        x[~mask] = np.nan
        module = self.make(4, method="zca", momentum=0, axis=axis)
        self.set_recovery(module, np.ones(4), np.full(4, 2.5))
        given = [np.ascontiguousarray(each.swapaxes(axis, -1)) for each in (x, dy)]
        y, dx = (each.swapaxes(axis, -1) for each in self.run(module, *given, mask=mask)[:2])
        assert_close(y[mask], oracle.whiten(x[mask], "zca", beta=2.5), 1e-4)
        oracle.assert_gradient(dx[mask], oracle.loss_near(x[mask], dy[mask], "zca"), x[mask], 1e-3)
        assert (y[~mask] == 2.5).all()
        assert not dx[~mask].any()
        assert_close((before := self.statistics(module))[0], x[mask].mean(0), 1e-5)
        self.run(module, *given, mask=np.zeros_like(mask))
        np.testing.assert_equal(self.statistics(module), before)

    @pytest.mark.parametrize(("method", "half"), [(DEFAULT, "float16"), ("zca", "bfloat16")])
    def test_half_precision(self, method, half):
        import ml_dtypes  # noqa: F401 (It gives NumPy bfloat16.)

        x = (100 * randn(64, 16) * np.linspace(1, 3, 16)).astype(half)  # Squares overflow float16.
        dy = np.random.default_rng(2).normal(size=x.shape).astype(half)
        module = self.make(16, half, method=method, momentum=0)
        y, dx, _ = self.run(module, x, dy)
        assert y.dtype.name == dx.dtype.name == half
        assert [each.dtype for each in self.statistics(module)] == ["float32"] * 2
        x, dy, rounding = x.astype(float), dy.astype(float), 2**-10 if half == "float16" else 2**-7
        assert_close(y, oracle.layer(x, method), rounding)
        oracle.assert_gradient(dx, oracle.loss_near(x, dy, method, shrinkage=None), x, rounding)

    def test_few_samples_warn_once(self):
        module = self.make(24, method="zca", group_size=12)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for rows in (13, 12, 12):
                self.run(module, randn(rows, 24).astype("float32"))
        [message] = [str(each.message) for each in caught]
        assert "12 samples" in message
        assert "smaller `group_size`" in message

    @pytest.mark.parametrize(
        ("name", "value"),
        [
            *[("method", "qr"), ("group_size", 0), ("iterations", 0), ("axis", 1.0)],
            *[("estimate", "mean"), ("recovery", "none"), ("epsilon", -1), ("momentum", 1.5)],
            *[("momentum", "fast"), ("shrinkage", 1.5), ("shrinkage", "oas"), ("shrinkage", True)],
        ],
    )
    def test_a_bad_argument_is_named(self, name, value):
        with pytest.raises(ValueError, match=rf"`{name[:3]}\w*` must be .* Received: {name[:3]}"):
            self.make(4, **{name: value})

    def test_a_bad_input_is_named(self):
        x = randn(30, 4).astype("float32")
        for module, given, mask, words in [
            (self.make(5), x, None, r"num_features=5 along axis -1.*\(30, 4\)"),
            (self.make(4, axis=2), x, None, "axis=2"),
            (self.make(4), x[0, 0, ...], None, "a sample axis and a feature axis"),
            (self.make(4), x.astype("complex64"), None, "real.*complex64"),
            (self.make(4), x, np.ones(7, bool), r"mask.shape=\(7,\)"),
        ]:
            with pytest.raises(ValueError, match=words):
                self.run(module, given, mask=mask)
        with pytest.raises(ValueError, match="num_features=0"):
            self.make(0)
        with pytest.raises(ValueError, match="a coloring matrix may have at most"):
            self.make(2**15, recovery="coloring")
