"""Keeps a caught exception from making a reference cycle."""

from typing import TypeVar

E = TypeVar("E", bound=BaseException)


def without_traceback(error: E) -> E:
    """For an error that is kept as a value. Its traceback holds the frames that hold the error, and
    only the garbage collector would free those."""
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error
