"""x"""

from typing import Literal

SignalName = Literal["ttft", "tpot"]

SIGNALS: tuple[SignalName, ...] = ("ttft", "tpot")
