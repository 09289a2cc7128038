"""The library's version, which the build reads and result files record."""

__version__ = "0.3.0"
