from tests.keras.surgery.backends import pytest_pycollect_makeitem  # noqa: F401
