"""Names the changes of a server that an alarm may have followed."""

RESTART = "the restart"
OUTAGE = "the outage"  # without the server's metrics, this is all that a restart shows

ServerIdentity = tuple[str, str]  # the model and the version


def identity_change(before: ServerIdentity | None, after: ServerIdentity | None) -> str | None:
    """Such as "model llama" or "version 2". None if nothing changed, or either side is unknown."""
    if before is None or after is None or before == after:
        return None
    (old_model, _), (model, version) = before, after
    return f"model {model}" if model != old_model else f"version {version}"


def most_specific(changes: list[str]) -> str | None:
    """The last new model or version, which says more than the restart that comes with it."""
    for change in reversed(changes):
        if change not in (RESTART, OUTAGE):
            return change
    return next((change for change in (RESTART, OUTAGE) if change in changes), None)
