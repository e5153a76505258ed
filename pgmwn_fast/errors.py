"""Defines the errors that commands show as one line, with no traceback."""

import shlex


class UserError(ValueError):
    """A problem that the user can fix. The message names the cause."""


class OptionError(UserError):
    """A wrong value for a field of `TrainConfig`. A command shows the field's flag in place of its name."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option, self.problem = option, problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"


class AmbiguityError(UserError):
    """A file that can be read in several ways. A command shows itself with the flags of each."""

    def __init__(self, problem: str, choices: list[list[str]]) -> None:
        super().__init__(problem, choices)
        self.problem, self.choices = problem, choices

    def __str__(self) -> str:
        return f"{self.problem}: give {' or '.join(map(shlex.join, self.choices))}"
