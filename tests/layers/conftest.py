from collections import defaultdict

import keras
import pytest

from tests.layers.harness import MODES

# Tests of one framework's own features are collected in the run on that backend.
collect_ignore = [
    f"on_{name}" for name in ("tensorflow", "jax", "torch") if name != keras.backend.backend()
]


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


def pytest_collection_modifyitems(config, items):
    """Under TensorFlow's XLA, `test_values` takes each value of a parameter once, not every mix.

    A case takes seconds to compile, and JAX puts them all through XLA. `--every-case` runs all.
    """
    tests = defaultdict(list)
    for item in items:
        compiled = hasattr(item, "callspec") and item.callspec.params.get("mode") == "xla"
        if compiled and item.path.name == "test_values.py" and not config.getoption("every_case"):
            tests[item.function].append(item)
    spare = [case for cases in tests.values() for case in _beyond_each_value(cases)]
    config.hook.pytest_deselected(items=spare)
    items[:] = [item for item in items if item not in spare]


def _beyond_each_value(cases):
    unseen = {case: set(map(repr, case.callspec.params.items())) for case in cases}
    while any(unseen.values()):
        seen = unseen.pop(max(unseen, key=lambda case: len(unseen[case])))
        unseen = {case: values - seen for case, values in unseen.items()}
    return list(unseen)
