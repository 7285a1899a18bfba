"""A canary and benchmark for LLM inference servers.

    import benchd
    run = benchd.bench("http://host:8000", rate=5, duration="30s")

`bench`, `sweep`, `check` and `compare` do what the commands of the same names do, and `benchd.aio`
has them as coroutines. They are imported on first use, so that `import benchd` is quick.
"""

import importlib

TYPE_CHECKING = False  # importing typing would take longer than all the rest
if TYPE_CHECKING:
    from benchd import aio
    from benchd.api import (
        CheckResult,
        Comparison,
        ResultError,
        Results,
        Run,
        UserError,
        bench,
        check,
        compare,
        sweep,
    )

__version__ = "0.1.0"
__all__ = [
    "CheckResult",
    "Comparison",
    "ResultError",
    "Results",
    "Run",
    "UserError",
    "aio",
    "bench",
    "check",
    "compare",
    "sweep",
]

if not TYPE_CHECKING:  # or a type checker would accept any attribute

    def __getattr__(name: str) -> object:
        if name == "aio":
            return importlib.import_module("benchd.aio")
        if name in __all__:
            return getattr(importlib.import_module("benchd.api"), name)
        raise AttributeError(f"module 'benchd' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
