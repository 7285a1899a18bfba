"""Sets a process up for measuring. The commands and their workers do; the Python API does not."""

import contextlib
import gc
import resource
import sys

MAX_WORKERS = 64  # processes, for any command


def set_up_for_measuring() -> None:
    """Call it once the imports are done."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # the usual 1,024 is a hidden connection limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 20), most_files))
    sys.setswitchinterval(0.0002)  # an exporter's thread may hold up the loop no longer
    gc.freeze()  # so that no collection walks through every module
