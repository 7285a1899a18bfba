"""The errors that users can fix themselves."""


class UserError(Exception):
    """A mistake in flags, configuration or an input file. The message says what to fix."""


class ResultError(UserError):
    """An error after something was measured, such as a full disk. `result` is not lost."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result
