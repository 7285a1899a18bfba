"""Text from servers and files, made safe for a terminal or a log."""


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
