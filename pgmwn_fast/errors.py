"""Defines the errors that commands show as one line, with no traceback."""


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause."""


class OptionError(UserError):
    """A wrong value for a field of `TrainConfig`. A command shows the field's flag in place of its name."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option, self.problem = option, problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"
