"""`compare` with the user's own loop, on problems whose answer is known."""

import copy
import json
import math
import random
import time
from importlib import metadata

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bwref.torch
from bwref.torch import BatchWhitening
from tests.ref.torch.surgery.networks import assert_state, global_random_state

ROWS = 256


def problem(correlation):
    """Two features of exactly this correlation, and their difference, scaled to variance 1."""
    white = np.random.default_rng(0).normal(size=(ROWS, 2))
    white = np.linalg.qr(white - white.mean(0))[0] * ROWS**0.5
    x = white @ np.linalg.cholesky([[1, correlation], [correlation, 1]]).T
    y = x[:, :1] - x[:, 1:]
    return torch.tensor(x).float(), torch.tensor(y / y.std()).float()


X, Y = problem(0.9)


def network(*before):
    """A norm without weights, and then a linear layer that starts at zero."""
    linear = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(linear.weight)
    return nn.Sequential(*before, nn.BatchNorm1d(2, eps=1e-9, affine=False), linear)


def errors(model):
    return (model(X) - Y) ** 2


def step(model, optimizer):
    optimizer.zero_grad()
    errors(model).mean().backward()
    optimizer.step()


def descend(model, factor, epochs=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.05 * factor)
    for _ in range(epochs):
        step(model, optimizer)
        yield


def descent(rate, curvature, steps=3):
    """The loss after each step of gradient descent, along one direction of that variance."""
    return (1 - 2 * rate * curvature) ** (2 * np.arange(1, steps + 1))


def compare(model=None, train=descend, evaluate=errors, **settings):
    usual = {"data": X, "mode": "min", "rate_factors": [6], "verbose": False}
    usual["candidates"] = {"zca": {"method": "zca"}}
    return bwref.torch.compare(model or network(), train, evaluate, **{**usual, **settings})


def test_every_run_is_gradient_descent_with_recalibrated_statistics(tmp_path):
    result = compare(rate_factors=[1, 6, 1e15])
    assert [run.diverged for run in result.runs] == [False] * 4 + [True] * 2
    for run in result.runs[:4]:
        assert (run.learning_rate, run.steps) == (pytest.approx(0.05 * run.rate_factor), (1, 2, 3))
        expected = descent(run.learning_rate, {"bn": 0.1, "zca": 1}[run.name])
        assert run.scores == pytest.approx(expected, rel=1e-3)
    assert result.advice.startswith("Use zca at 6 times your learning rate (0.3)")
    ours, theirs = result.best["zca"], result.best["bn"]
    assert (ours.steps_to_target, theirs.steps_to_target) == (1, 3)
    assert ours.seconds_to_target == ours.seconds_per_step > 0
    assert len(result.notes) == 1
    result.save(tmp_path / "a.json")
    stored = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert (stored["winner"], len(stored["runs"])) == ("zca", 6)


def test_the_grid_grows_until_the_best_rate_is_inside():
    # The best rates are 5 for a curvature of 0.1, and 0.5 for one of 1.
    best = compare(rate_factors=[1, 3]).best
    assert (best["bn"].rate_factor, best["zca"].rate_factor) == (81, 9)


def test_a_plain_loop_and_one_number():
    def train(model, factor):
        list(descend(model, factor))

    result = compare(train=train, evaluate=lambda model: errors(model).mean().item())
    assert [run.steps for run in result.runs] == [(3,), (3,)]
    assert (result.winner, result.best["zca"].score) == ("zca", pytest.approx(0.4**6, rel=1e-3))
    assert result.best["zca"].steps_to_target is result.best["zca"].seconds_to_target is None
    assert all(word in str(result) for word in ("`yield`", "one number"))
    assert result.version == metadata.version("batch-whitening")


def test_a_loop_without_an_optimizer():
    def by_hand(model, factor):
        for _ in range(2):
            [gradient] = torch.autograd.grad(errors(model).mean(), model[-1].weight)
            model[-1].weight.data -= 0.05 * factor * gradient
            yield

    result = compare(train=by_hand)
    assert result.runs[1].scores == pytest.approx(descent(0.3, 1, 2), rel=1e-3)
    assert (result.runs[1].steps, result.runs[1].learning_rate) == ((1, 2), 6)
    assert "rates shown are the factors" in result.notes[-1]


def test_two_optimizers_take_one_step_and_the_peak_rate_is_shown():
    def train(model, factor):
        optimizers = [torch.optim.SGD(x.parameters(), 0) for x in (model[0], model[-1])]
        for rate in (0.01, 0.02, 0.01):
            errors(model).mean().backward()
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = rate * factor
                optimizer.step()

    run = compare(network(nn.Linear(2, 2)), train).runs[0]
    assert (run.steps, run.learning_rate) == ((3,), 0.12)


def test_seeds_may_stop_early_and_what_follows_the_last_yield_counts():
    def train(model, factor):
        yield from descend(model, factor, epochs=1 + torch.initial_seed())
        model[-1].weight.data *= 0

    result = compare(train=train, seeds=2)
    assert [run.steps for run in result.runs[::2]] == [(1, 1), (1, 2, 2)]
    expected = (0.4**2, (1 + 0.4**4) / 2, 1)
    assert result.best["zca"].scores == pytest.approx(expected, rel=1e-3)
    result.plot()


def noisy_loop(model, factor):
    optimizer = torch.optim.SGD(model.parameters(), 0.01 * factor)
    for _ in range(2):
        for x, y in DataLoader(TensorDataset(X, Y), 128, shuffle=True):
            optimizer.zero_grad()
            jitter = random.random() + np.random.random()  # noqa: NPY002
            ((model(x) - jitter * y) ** 2).mean().backward()
            optimizer.step()
        yield


def test_runs_of_one_seed_are_alike_and_nothing_is_changed():
    model = network(nn.Linear(2, 2), nn.Dropout(0.3))
    state, generators = copy.deepcopy(model.state_dict()), global_random_state()
    settings = {"candidates": {"same": {"names": "2", "method": "bn"}}, "seeds": 2}
    loader = DataLoader(TensorDataset(X, Y), 128, shuffle=True)
    first, twin, second, _ = compare(model, noisy_loop, data=loader, **settings).runs
    assert first.scores == pytest.approx(twin.scores, rel=1e-3)
    assert first.scores != pytest.approx(second.scores, rel=1e-3)
    assert_state(model, state)
    assert all(x.training for x in model.modules())
    assert all(x.grad is None for x in model.parameters())
    np.testing.assert_equal(global_random_state(), generators)

    # Training goes on as if it had not been scored.
    unscored = compare(model, lambda *given: list(noisy_loop(*given)), data=loader, **settings)
    assert unscored.runs[0].scores == first.scores[-1:]


def test_seeds_that_change_nothing_count_as_one():
    result = compare(seeds=2)
    assert (result.best["bn"].seeds, result.interrupted) == (1, False)
    assert "count as one" in result.notes[-1]


def test_a_norm_that_the_loop_freezes_keeps_its_statistics_and_scoring_is_not_timed(monkeypatch):
    def train(model, factor):
        model[0].eval()
        yield from descend(model, factor)
        model.eval()

    def evaluate(model):
        seen.append((model[0].running_var.tolist(), model[1].running_mean.tolist()))
        return errors(model)

    model = network(nn.BatchNorm1d(2, eps=1e-9).requires_grad_(False))
    seen, now = [], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: now() + 3600 * len(seen))
    model[1].running_mean += 1
    result = compare(model, train, evaluate, data=3 * X + 5, candidates={"a": {"names": "1"}})
    np.testing.assert_allclose(seen[2:], [([1, 1], [5, 5])] * 6, rtol=1e-5)
    assert result.runs[0].seconds[-1] < 3600


@pytest.mark.parametrize("form", [lambda x: x, torch.mean, lambda x: 100 * x.mean().item()])
@pytest.mark.parametrize(("ours", "winner"), [(206, None), (250, "zca")])
def test_a_lead_must_exceed_the_luck_of_the_examples(form, ours, winner):
    def hits(model):
        model(X)
        whitens = isinstance(model[0], BatchWhitening)
        order = np.random.default_rng(int(whitens)).permutation(ROWS)
        return form(torch.tensor(order < (ours if whitens else 200)).float())

    assert compare(evaluate=hits, mode="max").winner == winner


def test_a_loop_that_raises_on_nan_has_diverged_even_if_the_score_is_finite():
    def train(model, factor):
        for _ in descend(model, factor, epochs=9):
            assert model[-1].weight.isfinite().all()

    result = compare(train=train, evaluate=lambda x: errors(x) < 1, rate_factors=[1e15])
    assert [run.diverged for run in result.runs] == [True, True]


def test_an_interrupt_keeps_the_finished_runs():
    def train(model, factor):
        if factor > 1:
            raise KeyboardInterrupt
        return descend(model, factor)

    result = compare(train=train, rate_factors=[1, 3])
    assert (len(result.runs), result.interrupted) == (2, True)


def test_ends_go_by_the_order_of_the_calls():
    class Shuffled(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("middle", "last", "first", "unused"):
                self.add_module(name, nn.BatchNorm1d(2))

        def forward(self, x):
            return self.last(self.middle(self.first(x)))

    def evaluate(model):
        seen.add(tuple(name for name, x in model.named_children() if type(x) is BatchWhitening))
        return errors(model)

    seen = set()
    assert list(compare(Shuffled(), evaluate=evaluate, candidates="ends").best) == ["bn", "ends"]
    assert seen == {(), ("last", "first")}


def test_the_default_candidate_is_what_diagnose_suggests():
    def evaluate(model):
        seen.update((x.method, x.group_size) for x in model if type(x) is BatchWhitening)
        return errors(model)

    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Linear(2, 64), nn.BatchNorm1d(64), nn.Linear(64, 1)), set()
    compare(model, evaluate=evaluate, candidates=None)
    [layer] = bwref.torch.diagnose(model, X.repeat(16, 1), batch_size=1024).layers
    assert seen == {(layer.suggestion.method, layer.suggestion.group_size)} == {("itn-cor", 64)}


def test_the_original_is_not_trained_by_mistake():
    model = network()
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match="holds those of the original"):
        compare(model, lambda _, factor: descend(model, factor))
    assert_state(model, state)


def test_a_candidate_that_whitens_nothing_is_refused():
    with pytest.warns(UserWarning, match="dropout"), pytest.raises(ValueError, match="nothing to"):
        compare(network(nn.Dropout()))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": nn.Linear(2, 1)}, ValueError, "has no batch norm"),
        ({"mode": "auto"}, ValueError, "`mode`"),
        ({"train": None}, ValueError, "`train` must be a function"),
        ({"train": lambda *_: None}, ValueError, "left that module as it was"),
        ({"train": lambda *_: 1 / 0}, ZeroDivisionError, "division"),
        ({"train": lambda x, _: descend(x, 1), "rate_factors": [1, 3]}, ValueError, "ignores"),
        ({"evaluate": lambda _: 0.5}, ValueError, "must run the module"),
        ({"evaluate": lambda _: errors(network())}, ValueError, "must run the module"),
        ({"evaluate": lambda _: (0.1, 0.9)}, TypeError, "must return a number"),
        ({"evaluate": lambda x: errors(x) * math.nan}, ValueError, "before any training"),
        ({"data": X / 0}, ValueError, "`data` must give finite"),
    ],
)
def test_refusals(changes, error, message):
    with pytest.raises(error, match=message):
        compare(**changes)


@pytest.mark.parametrize("loop_freezes", [False, True])
def test_a_trained_module_starts_every_norm_from_its_predictions(loop_freezes):
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    for _ in range(3):  # So few that the running statistics lag
        step(model, torch.optim.SGD(model.parameters(), 0.2))
    expected = errors(copy.deepcopy(model).train(not loop_freezes)).mean().item()

    def train(copy, factor):
        step(copy.train(not loop_freezes), torch.optim.SGD(copy.parameters(), 1e-6 * factor))

    result = compare(model, train, candidates=None)
    assert [run.scores[0] for run in result.runs] == pytest.approx([expected] * 2, rel=1e-2)
    assert result.winner is None
    assert "same predictions" in " ".join(result.notes)


def test_a_call_that_only_checks_the_shapes_is_no_training():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    model(X + 1)
    assert "trained" not in " ".join(compare(model).notes)


@pytest.mark.parametrize("each_example", [False, True])
@pytest.mark.parametrize("unit", [1, 100, 1000])
def test_the_verdict_is_the_same_for_a_share_and_a_percentage(unit, each_example):
    def evaluate(copy):
        copy(X.repeat(40, 1)[:10_000])
        right = torch.arange(10_000) % 100 < (96 if isinstance(copy[0], BatchWhitening) else 92)
        return unit * (right.double() if each_example else right.double().mean())

    assert compare(evaluate=evaluate, mode="max").winner == "zca"


def test_a_loop_that_trains_a_module_of_its_own_is_refused():
    with pytest.raises(ValueError, match="must train the module that it is given"):
        compare(train=lambda copy, factor: descend(network(), factor))


def test_a_clear_lead_in_a_score_that_counts_no_examples():
    def area_under_a_curve(copy):
        copy(X.repeat(40, 1))
        return 0.985317 if isinstance(copy[0], BatchWhitening) else 0.960231

    assert compare(evaluate=area_under_a_curve, mode="max").winner == "zca"


def test_a_trained_head_that_only_training_runs_and_data_of_the_candidates_own():
    class WithAuxiliaryHead(nn.Module):
        def __init__(self):
            super().__init__()
            self.main, self.extra = (
                nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1)) for _ in "ab"
            )

        def forward(self, x):
            return self.main(x) + (0.1 * self.extra(x) if self.training else 0)

    list(descend(model := WithAuxiliaryHead(), 1))
    own = {"data": iter(X.split(100)), "names": ["main.0"]}
    result = compare(model, candidates={"default": {}, "own": own})
    assert [run.diverged for run in result.runs] == [False] * 3
