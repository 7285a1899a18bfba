"""The errors that users can fix themselves."""

from benchd.core.text import without_credentials


class UserError(Exception):
    """A mistake in flags, configuration or an input file. The message says what to fix.

    A message may quote what the user typed, so a URL's password and query are removed from it.
    """

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))


class ResultError(UserError):
    """An error after something was measured, such as a full disk. `result` is not lost."""

    def __init__(self, message: str, result: object) -> None:
        super().__init__(message)
        self.result = result
