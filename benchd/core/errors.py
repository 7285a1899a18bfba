"""The error that users can fix themselves."""


class UserError(Exception):
    """A mistake in flags, configuration or an input file. The message says what to fix."""
