"""The stored form of the daemon's state. See data/released/state/README.md."""

import json
import math
import shutil
from collections import defaultdict

import msgspec
import pytest
from pytest import approx

from benchd.alarm.detector import ALARM_SIGNALS
from benchd.alarm.status import recent_blocks, signal_statuses
from benchd.config.probe import ProbeConfig
from benchd.core.events import AlarmCleared, AlarmRaised, AlarmSettings
from benchd.daemon import state_format
from benchd.daemon.state import State, StateDirectory, decode_state, encode_state
from benchd.daemon.state_format import STORED_SIGNALS, StoredState
from tests.histories import START, eventful_fleet
from tests.scripted import DATA

RELEASED = DATA / "released/state"


def stored_json(path):
    return json.loads(path.read_text())["state"]


def load(name, folder):
    shutil.copy(RELEASED / name, folder / "state.json")
    return StateDirectory(folder).load()


@pytest.mark.parametrize("name", ["state.json", "every-field.json"])
def test_a_released_file_is_saved_as_the_same_json(tmp_path, name):
    state, folder = load(name, tmp_path), StateDirectory(tmp_path)
    folder.save(encode_state(state))
    assert json.loads((tmp_path / "state.json").read_text())["v"] == 1
    assert stored_json(tmp_path / "state.json") == stored_json(RELEASED / name)
    assert folder.load() == state and not folder.damaged()


def test_the_fixture_gives_every_stored_field_a_value():
    """Otherwise the round trip would not notice a field that the conversion drops."""
    values = defaultdict(list)

    def collect(value):
        if isinstance(value, msgspec.Struct):
            for name, item in msgspec.structs.asdict(value).items():
                values[type(value), name].append(item)
                collect(item)
        elif isinstance(value, dict | list | tuple):
            for item in value.values() if isinstance(value, dict) else value:
                collect(item)

    collect(msgspec.convert(stored_json(RELEASED / "every-field.json"), StoredState, str_keys=True))
    defaults = ("unknown", -86_400, (0, 0), *msgspec.structs.astuple(AlarmSettings()))
    structs = [
        struct
        for name, struct in vars(state_format).items()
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
    assert improved.threshold_ratio == approx(1.252, abs=0.001)
    assert (relapsed.cause, relapsed.since) == ("queueing", "version 2")
    assert relapsed.onset == approx(START + 2700, abs=10) and relapsed.raised_at > relapsed.onset
    assert status("slow-tail").alarm.in_tail and not relapsed.in_tail
    assert status("still-learning").learned == 3 / 16
    assert status("late").blind and not improved.blind
    targets = stored_json(RELEASED / "every-field.json")["watch"]["targets"]
    start, trimmed_mean, _, _ = targets["slow-tail"]["probes"]["p"]["tracks"]["ttft"]["recent"][-1]
    last_block = recent_blocks(detector, "slow-tail", "p", "ttft")[-1]
    assert last_block == (round(start, 1), round(math.exp(trimmed_mean), 6))


def test_a_restored_detector_goes_on_as_one_that_was_never_stored():
    unbroken, restored, events = State(), State(), []
    for number, entry in enumerate(eventful_fleet(4000)):
        if number % 97 == 0:
            restored = decode_state(encode_state(restored))
            assert restored == unbroken
        expected = unbroken.detector.add(entry)
        assert restored.detector.add(entry) == expected
        events += expected
    raised = {event.target for event in events if isinstance(event, AlarmRaised)}
    cleared = {event.target for event in events if isinstance(event, AlarmCleared)}
    assert raised == {"slow-tail", "relapsed", "joined", "successor"}
    assert cleared == {"slow-tail", "relapsed"}


def test_the_format_holds_every_signal_that_has_an_alarm():
    """An alarm on another signal needs a new format, or its baseline would be lost at a restart."""
    assert list(STORED_SIGNALS) == ALARM_SIGNALS
