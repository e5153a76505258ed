"""The error that commands show as one line, with no traceback."""


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause."""
