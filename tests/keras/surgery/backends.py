"""Which tests of the tools run on which backend.

The tools work on Keras's graphs and in NumPy, so all their tests run on PyTorch, which traces
nothing and is by far the quickest. The other backends get those that their tensors could break.
"""

from tests.support.harness import BACKEND


def also_on(*backends):
    def mark(test):
        test.backends = backends
        return test

    return mark


everywhere = also_on("tensorflow", "jax")


def cases(every, **others):
    """All on PyTorch. Another backend gets those at the indices that are given for it."""
    every = list(every)
    return [every[index] for index in others[BACKEND]] if BACKEND in others else every


def pytest_pycollect_makeitem(name, obj):
    """A hook for the `conftest.py` of each tool's tests."""
    runs_here = BACKEND in ("torch", *getattr(obj, "backends", ()))
    return [] if name.startswith("test_") and not runs_here else None
