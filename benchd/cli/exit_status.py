"""The exit statuses of the commands."""

OK = 0
SERVER_FAILED = 1
USAGE = 2
TOO_LITTLE_DATA = 3
INTERRUPTED = 130
