"""Decides whether a probe can send a row of its dataset, and whether it wants to."""

from benchd.config.probe import ProbeConfig
from benchd.core.request import POOLING_APIS
from benchd.workload import media
from benchd.workload.expectations import cannot_be_met
from benchd.workload.formats.reading import Reading
from benchd.workload.formats.values import json_text
from benchd.workload.lengths import counted_tokens
from benchd.workload.rows import DatasetRow, FilteredOut, Unusable
from benchd.workload.tokenizer import Tokenizer


def check_row(
    probe: ProbeConfig, tokenizer: Tokenizer | None, row: DatasetRow, reading: Reading
) -> None:
    """Raises Unusable. It also notes in `reading` what the probe leaves out of the row."""
    if row.images or row.audio:
        media.files_of(row, probe)
    if probe.speed and row.at is None:
        raise Unusable("the row has no timestamp")
    if row.api:
        _check_api(row.api, probe, reading)
    if problem := cannot_be_met(probe.expect, {**row.extra, **probe.extra}):
        # Without the detail, since skipped rows are counted by their message.
        raise Unusable(f"expect cannot be judged: {problem.partition(':')[0]}")
    if probe.min_input_tokens or probe.max_input_tokens:
        tokens = _input_tokens(row, tokenizer)
        _check_length(tokens, "input", probe.min_input_tokens, probe.max_input_tokens)
    if (probe.min_output_tokens or probe.max_output_tokens) and (row.output_tokens or row.answer):
        tokens = row.output_tokens or counted_tokens(row.answer or "", tokenizer)
        _check_length(tokens, "output", probe.min_output_tokens, probe.max_output_tokens)
    _remark_on(row, probe, reading)


def _check_api(api: str, probe: ProbeConfig, reading: Reading) -> None:
    """A row is sent to another API than its own only if the user has chosen that one."""
    reading.first_api = reading.first_api or api
    if api == (probe.api or "chat"):
        return
    # A file that starts with a row for any API but chat sets the probe's.
    is_chosen = probe.api == "chat" or probe.api not in (None, reading.first_api)
    if not is_chosen or api in POOLING_APIS or not probe.generates:
        raise Unusable(f"the row is a request for the {api} API, which is not the probe's")


def _input_tokens(row: DatasetRow, tokenizer: Tokenizer | None) -> int:
    """Of the first request, without the chat template. For a batch, of its longest input."""
    if row.token_ids or row.input_tokens:
        return len(row.token_ids) or row.input_tokens or 0
    if row.inputs:
        return max(counted_tokens(row.query + text, tokenizer) for text in row.inputs)
    texts = [message.text for message in row.messages]
    if tools := row.extra.get("tools"):
        texts.append(json_text(tools))
    return counted_tokens("\n".join(texts), tokenizer)


def _check_length(tokens: int, kind: str, least: int | None, most: int | None) -> None:
    if least and tokens < least:
        raise FilteredOut(f"the row's {kind} is shorter than min_{kind}_tokens, {least:,}")
    if most and tokens > most:
        raise FilteredOut(f"the row's {kind} is longer than max_{kind}_tokens, {most:,}")


def _remark_on(row: DatasetRow, probe: ProbeConfig, reading: Reading) -> None:
    remarks = reading.remarks
    if row.api and row.api != (probe.api or "chat"):
        reading.count(f"were written for the {row.api} API, and are sent to the {probe.api} API")
    elif row.api and row.api != "chat":
        remarks["api"] = f"written for the {row.api} API"
    if row.later_turns and probe.converses:
        remarks["turns"] = "sent as conversations"
    elif row.later_turns:
        remarks["turns"] = "only first turns are sent"
        if probe.turns is None and probe.generates:
            reading.count("have later turns, which are not sent; set turns to all")
    if probe.generates and probe.output_tokens is None and not (row.output_tokens or row.answer):
        remarks["output"] = "rows without an output length get the default one"
