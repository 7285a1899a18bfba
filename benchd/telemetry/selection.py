"""Which of a source's GPUs serve a target. Pure."""

from collections.abc import Sequence

from benchd.telemetry.readings import Reading

_SEVERAL = "it shows several GPUs; set gpus (--gpus) to all, or to some of"


class Selection:
    def __init__(self, asked: Sequence[str]) -> None:
        self._asked = asked
        self.uuids: list[str] = []

    def update(self, readings: Sequence[Reading]) -> str | None:
        """Returns what is wrong, if anything. A GPU that vanishes stays chosen, as missing."""
        present = [reading.uuid for reading in readings]
        if not present:
            return "it shows no GPU"
        problem = None
        if not self._asked:
            found = present if len(present) == 1 else [u for u in self.uuids if u in present]
            problem = None if found else f"{_SEVERAL} {_listed(readings)}"
        elif list(self._asked) == ["all"]:
            found = present
        else:
            found = []
            for name in self._asked:
                matches = [r.uuid for r in readings if _is_called(r, name)]
                if len(matches) == 1:
                    found += matches
                else:
                    problem = f"it has no single GPU {name}; it shows {_listed(readings)}"
        missing = [uuid for uuid in self.uuids if uuid not in present]
        # With all new GPUs, the server has moved to another host.
        moved = found and not set(found) & set(self.uuids) and not problem
        self.uuids = list(dict.fromkeys(found + ([] if moved else missing)))
        return problem


def _is_called(reading: Reading, name: str) -> bool:
    if name.isdecimal():
        return name == reading.number
    return reading.uuid.lower().removeprefix("gpu-").startswith(name.lower().removeprefix("gpu-"))


def _listed(readings: Sequence[Reading]) -> str:
    return ", ".join(f"{r.number} ({r.uuid[:12]})" if r.number else r.uuid[:12] for r in readings)
