"""The paper's experiments: data sets, one training loop, and the table of recipes."""


class UserError(Exception):
    """Bad input or a bad flag. The command line prints the message, and no traceback."""
