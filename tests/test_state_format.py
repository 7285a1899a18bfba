"""The stored form of the daemon's state. See data/released/state/README.md."""

import json
import math
import random
import shutil
from collections import defaultdict

import msgspec
import msgspec.inspect
import pytest
from pytest import approx

from benchd.alarm.replay import replay
from benchd.alarm.status import recent_blocks, signal_statuses
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmCleared, AlarmRaised, AlarmSettings
from benchd.daemon import state_format, state_format_1
from benchd.daemon.state import State, StateDirectory, decode_state, encode_state
from tests.histories import START, eventful_fleet
from tests.scenarios import DAY, paced
from tests.scripted import DATA
from tests.simulated import monitored

RELEASED = DATA / "released/state"


def stored_json(path):
    return json.loads(path.read_text())["state"]


def load(name, folder):
    shutil.copy(RELEASED / name, folder / "state.json")
    return StateDirectory(folder).load()


@pytest.mark.parametrize("name", ["state.json", "every-field.json"])
def test_a_released_file_is_migrated_with_every_level_alarm_and_pause(tmp_path, name):
    state, folder, then = (
        load(name, tmp_path),
        StateDirectory(tmp_path),
        stored_json(RELEASED / name),
    )
    folder.save(encode_state(state))
    assert json.loads((tmp_path / "state.json").read_text())["v"] == 2
    assert folder.load() == state and not folder.damaged()
    assert msgspec.to_builtins(state.pauses) == then["pauses"]
    for key, workload in then["watch"]["normals"].items():
        for signal, baseline in workload["baselines"].items():
            now = state.detector.workloads[key].baselines[signal].statistics
            for statistic, stored in (("latency", baseline["typical"]), ("tail", baseline["tail"])):
                assert now[statistic].level.value == stored["level"][0]
                variances = [moments.value for moments in now[statistic].noise.allan]
                assert variances == [variance for variance, _ in stored["steps"]]
    for target, context in then["watch"]["targets"].items():
        for probe, detectors in context["probes"].items():
            stored = {name: t["alarm"] for name, t in detectors["tracks"].items() if t["alarm"]}
            signals = state.detector.signals_of(target, probe)
            alarms = {name: each.alarm for name, (each, _) in signals.items() if each.alarm}
            assert alarms.keys() == stored.keys()
            for field in ("raised_at", "onset", "ratio", "cause", "since", "evidence"):
                assert all(getattr(alarms[name], field) == stored[name][field] for name in stored)


def test_a_migrated_state_goes_on_to_the_alarms_that_were_due(tmp_path):
    detector = load("every-field.json", tmp_path).detector
    rest = [entry for entry in eventful_fleet(4000) if entry.time > START + 3000]
    events = [event for entry in rest for event in detector.add(entry)]
    raised = {event.target for event in events if isinstance(event, AlarmRaised)}
    cleared = {event.target: event.time for event in events if isinstance(event, AlarmCleared)}
    assert raised == {"joined", "successor", "improved"}
    assert cleared.keys() == {"slow-tail", "relapsed"}
    assert cleared["slow-tail"] > START + 3200 and cleared["relapsed"] > START + 3300


def test_the_fixture_gives_every_stored_field_a_value():
    """Otherwise the tests would not notice a field that the conversion drops."""
    values = defaultdict(list)

    def collect(value):
        if isinstance(value, msgspec.Struct):
            for name, item in msgspec.structs.asdict(value).items():
                values[type(value), name].append(item)
                collect(item)
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                collect(item)

    collect(
        msgspec.convert(
            stored_json(RELEASED / "every-field.json"), state_format_1.StoredState, str_keys=True
        )
    )
    defaults = ("unknown", -86_400, (0, 0), *msgspec.structs.astuple(AlarmSettings()))
    structs = [
        struct
        for name, struct in vars(state_format_1).items()
        if name.startswith("Stored") and hasattr(struct, "__struct_fields__")
    ]
    unset = [
        f"{struct.__name__}.{name}"
        for struct in structs
        for name in struct.__struct_fields__
        if not any(value and value not in defaults for value in values[struct, name])
    ]
    assert structs and unset == []


def test_a_released_file_means_what_it_meant(tmp_path):
    """A round trip would not notice two fields that are swapped in both directions."""
    detector = load("every-field.json", tmp_path).detector

    def status(target):
        settings = AlarmSettings(learning_blocks=16)
        return signal_statuses(detector, target, ProbeConfig(name="p"), settings)["ttft"]

    improved, relapsed = status("improved"), status("relapsed").alarm
    assert improved.baseline_seconds == approx(0.5 * 0.2, rel=0.05)
    assert improved.threshold_ratio == approx(1.2)  # its min_slowdown
    assert relapsed.severity == "critical" and status("slow-tail").alarm.severity == "warning"
    assert (relapsed.cause, relapsed.since) == ("queueing", "version 2")
    assert relapsed.onset == approx(START + 2700, abs=10) and relapsed.raised_at > relapsed.onset
    assert "twice the median" in status("slow-tail").alarm.evidence[0]
    assert status("still-learning").learned == 3 / 16
    assert status("late").blind and not improved.blind
    targets = stored_json(RELEASED / "every-field.json")["watch"]["targets"]
    start, trimmed_mean, _, _ = targets["slow-tail"]["probes"]["p"]["tracks"]["ttft"]["recent"][-1]
    last_block = recent_blocks(detector, "slow-tail", "p", "ttft")[-1]
    assert last_block == (round(start, 1), approx(math.exp(trimmed_mean), rel=1e-4))


def test_a_restored_detector_goes_on_as_one_that_was_never_stored():
    unbroken, restored, events = State(), State(), []
    for number, entry in enumerate(eventful_fleet(4000)):
        if number % 97 == 0:
            restored = decode_state(b"".join(encode_state(restored)))
            assert restored == unbroken
        expected = unbroken.detector.add(entry)
        assert restored.detector.add(entry) == expected
        events += expected
    raised = {event.target for event in events if isinstance(event, AlarmRaised)}
    cleared = {event.target for event in events if isinstance(event, AlarmCleared)}
    assert raised == {"slow-tail", "relapsed", "joined", "successor", "improved"}
    assert cleared == {"slow-tail", "relapsed"}


def nightly():
    return paced(
        random.Random(1), 2.2 * DAY, lambda t: 2 if 3 < t % DAY / 3600 < 6 else 1, every=60
    )


def diagnosed():
    return monitored([(800, {}), (200, {"prefill_ms": 3})]).entries


@pytest.mark.parametrize("entries", [nightly, diagnosed])
def test_patterns_and_diagnostics_are_stored_whole(entries):
    state = State()
    assert replay(entries(), state.detector)
    assert decode_state(b"".join(encode_state(state))) == state


def test_the_schema_of_format_2_has_not_changed():
    """Add a field with a default and update the file. Any other change needs a new format."""
    schema = msgspec.json.schema(state_format.StoredState, schema_hook=lambda _: {"type": "array"})[
        "$defs"
    ]
    fields = {
        name: list(struct.__annotations__)
        for name in schema
        if (struct := getattr(state_format, name, None))
    }
    assert fields == json.loads((DATA / "state-format-2.json").read_text())


def test_the_schema_has_every_field_of_the_alarms_structs():
    """A field that the schema lacks would silently be lost at a restart."""

    def shape(kind):
        if isinstance(kind, msgspec.inspect.StructType):
            return {field.name: shape(field.type) for field in kind.fields}
        parts = ("types", "item_types", "item_type", "key_type", "value_type", "values")
        found = [getattr(kind, part) for part in parts if hasattr(kind, part)]
        if isinstance(kind, tuple):
            return [shape(each) for each in kind]
        return [shape(each) for each in found] if found else kind if isinstance(kind, str) else None

    in_memory, stored = map(msgspec.inspect.type_info, (State, state_format.StoredState))
    assert shape(in_memory) == shape(stored)
