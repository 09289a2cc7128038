"""The `bwkeras` command line. Its commands are public; these modules are not."""

__all__: list[str] = []
