"""Makes a row of one item of a file, and tells its kind by its fields. No I/O."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace

from benchd.config.dataset_fields import GENERATION_FIELDS, OVERRULED_FIELDS, POOLING_FIELDS
from benchd.core.request import POOLING_APIS, Message
from benchd.workload.formats import traces
from benchd.workload.formats.attachments import RowMedia
from benchd.workload.formats.conversations import first_request, joined, last_request
from benchd.workload.formats.fields import Fields, Layouts
from benchd.workload.formats.messages import (
    Chat,
    has_unsent_details,
    is_message,
    without_image_tags,
)
from benchd.workload.formats.pooling import pooling_row, several_texts
from benchd.workload.formats.reading import Reading, ReadOptions
from benchd.workload.formats.tools import with_tools
from benchd.workload.formats.values import (
    integers,
    json_text,
    structured,
    text_of,
    token_count,
    typed,
)
from benchd.workload.lengths import instruction_answer_tokens
from benchd.workload.rows import DatasetRow, Unusable

NO_PROMPT = "the row has no prompt"
WRONG_TYPE = "a value is of the wrong type"
_API_OF_PATH = {
    "chat/completions": "chat",
    **{api: api for api in ("completions", "responses", "messages", "embeddings", "rerank")},
}
_MESSAGES_IN_A_CELL = re.compile(r"""\[+\s*\{\s*['"](role|content|from)['"]""")
_MEANINGS_IN_A_BODY = (
    *("prompt", "messages", "system", "tools", "token_ids", "query", "documents"),
    *("output_tokens", "ignore_eos"),
)
_LEAST_LENGTHS = ("min_tokens", "min_length")  # in a body, these do not force the whole length
_UNSENT_DETAILS = (
    "have messages with details that are not sent, such as cache_control, reasoning, or the "
    "division of a text into parts"
)


def row_of(item: Any, layouts: Layouts | None = None) -> DatasetRow:
    """Parses a text, a list or an object. Raises Unusable."""
    layouts = layouts or Layouts(Reading(ReadOptions()))
    try:
        return checked(_any_row(item, layouts))
    except (msgspec.ValidationError, UnicodeError):
        raise Unusable(WRONG_TYPE) from None


def checked(row: DatasetRow) -> DatasetRow:
    if row.input_tokens and not (row.later_turns or row.history or row.extra):
        return row
    ends_well = row.prompt.strip() or (row.history and row.history[-1].role != "system")
    if not (ends_well or row.token_ids or row.inputs or row.input_tokens):
        raise Unusable(NO_PROMPT)
    try:
        msgspec.json.encode(row)
    except UnicodeEncodeError:
        raise Unusable("the row's text is not valid Unicode (an unpaired surrogate)") from None
    return row


def _any_row(item: Any, layouts: Layouts) -> DatasetRow:
    if isinstance(item, str):
        return DatasetRow(prompt=item)
    if isinstance(item, list):
        item = {"input_ids" if item and isinstance(item[0], int) else "messages": item}
    fields = layouts.fields(item if isinstance(item, dict) else typed(item, dict[str, Any]))
    keys = fields.keys
    if fields.layout.has_only_lengths and type(fields.peek("input_tokens")) is int:
        return traces.with_time(traces.lengths_row(fields), fields)  # a trace has millions
    if "conversation" in keys and fields.key("conversation"):
        row = _sharegpt_row(fields)
        # Collections of chats record when each took place, which is no schedule.
        is_schedule = fields.is_mapped("timestamp") or layouts.reading.options.needs_times
        return traces.with_time(row, fields) if is_schedule else row
    if "instruction" in keys and fields.key("instruction"):
        row = _instruction_row(fields)
    elif "body" in keys and not fields.layout.has_content:
        row = _body_row(fields)
    elif "extra" in keys and isinstance(extra := structured(fields.peek("extra")), dict):
        key = fields.key("extra")
        fields.get("extra")
        own = {name: value for name, value in fields.values.items() if name != key}
        row = _with_body(layouts, own | extra, extra, force_length=True)
    else:
        row = request_row(fields)
    if "timestamp" in keys:
        row = traces.with_time(row, fields)
    return traces.with_session(row, fields) if "session" in keys else row


def _sharegpt_row(fields: Fields) -> DatasetRow:
    """ShareGPT and LLaVA: the first turn is the prompt, and the second gives the length."""
    fields.name_format("ShareGPT conversations")
    whole, media = fields.reading.options.whole_conversations, RowMedia()
    entries = structured(fields.get("conversation") or [])
    if isinstance(entries, list) and isinstance(fields.values.get("chosen"), dict):
        entries = [*entries, fields.use("chosen")]
    chat = Chat(entries[:3] if isinstance(entries, list) and not whole else entries, media)
    turns = chat.messages[1:3] if _has_system(chat.messages) else chat.messages[:2]
    # VisionArena has each message in a list of its own, and may have only the question.
    if not (len(turns) == 1 and isinstance(entries[0], list)):
        _check_opening(turns)
    media.add_fields(fields)
    if media.count:
        chat.messages = [
            replace(each, content=without_image_tags(each.content)) if each.role == "user" else each
            for each in chat.messages
        ]
    length = _output_tokens(fields) if fields.is_mapped("output_tokens") else None
    content = first_request(chat, whole, length)
    row = DatasetRow(**content, **media.row_fields(content), output_tokens=length)
    if "tools" in fields.keys and not fields.layouts.pools and (extra := with_tools({}, fields)):
        row = replace(row, extra=with_tools(extra | fields.sent(("tool_choice",)), fields))
    return _with_system(row, fields)


def _check_opening(turns: list[Message]) -> None:
    if len(turns) < 2:
        raise Unusable("the conversation has fewer than two turns")
    if (turns[0].role, turns[1].role) != ("user", "assistant") or not turns[1].text.strip():
        raise Unusable("the conversation does not start with a question and its answer")


def _instruction_row(fields: Fields) -> DatasetRow:
    """Alpaca, Dolly and TensorRT-LLM, which puts the instruction last."""
    fields.name_format("instructions")
    parts = [fields.get("context"), fields.get("instruction")]
    prompt, media = " ".join(text_of(part) for part in parts if part), RowMedia()
    media.add_fields(fields)
    answer = text_of(fields.get("answer" if fields.is_mapped("answer") else "output") or "")
    length = None if answer and not fields.is_mapped("output_tokens") else _output_tokens(fields)
    row = DatasetRow(
        prompt=without_image_tags(prompt) if media.count else prompt,
        output_tokens=length or instruction_answer_tokens(answer) or None,
        **media.row_fields(),
    )
    return _with_system(_with_history(row, fields), fields)


def _with_history(row: DatasetRow, fields: Fields) -> DatasetRow:
    """LLaMA-Factory keeps the earlier questions and answers in a field of their own."""
    if "history" not in fields.keys or not isinstance(structured(fields.peek("history")), list):
        return row
    chat = Chat(fields.get("history"), RowMedia())
    if not (chat.messages and fields.reading.options.whole_conversations):
        return replace(row, history=tuple(chat.messages))
    chat.messages.append(Message("user", row.prompt))
    whole = first_request(chat, True, None)
    if turns := whole["later_turns"]:
        last = replace(turns[-1], output_tokens=row.output_tokens, answer=row.answer)
        return replace(row, **whole | {"later_turns": (*turns[:-1], last), "output_tokens": None})
    return replace(row, history=tuple(chat.messages[:-1]))


def _has_system(messages: list[Message] | tuple[Message, ...]) -> bool:
    return bool(messages) and messages[0].role == "system"


def _with_system(row: DatasetRow, fields: Fields) -> DatasetRow:
    if "system" not in fields.keys or _has_system(row.history) or fields.layouts.pools:
        return row
    if row.token_ids or not isinstance(fields.peek("system"), str | list):
        return row
    [system] = Chat([{"role": "system", "content": fields.get("system")}], RowMedia()).messages
    return replace(row, history=(system, *row.history)) if system.content.strip() else row


def _body_row(fields: Fields) -> DatasetRow:
    """A line of a batch file or of a log, which holds a request as it was written for an API."""
    key, body = fields.key("body"), structured(fields.peek("body"))
    if key is None or not isinstance(body, dict):
        return request_row(fields)
    fields.use(key)
    if key == "row":  # Hugging Face's dataset viewer
        return _any_row(body, fields.layouts)
    api = "messages" if key == "params" and "custom_id" in fields.values else None
    if (url := fields.get("url")) is not None:
        path = text_of(url).partition("?")[0].rstrip("/")
        api = next((api for end, api in _API_OF_PATH.items() if path.endswith(end)), None)
        if api is None:
            raise Unusable("the row's url is that of an API that benchd does not send")
    fields.name_format("request bodies")
    row = _with_body(fields.layouts, body, body, force_length=False, api=api)
    if any(has_unsent_details(body.get(name)) for name in ("messages", "input", "system")):
        fields.reading.count(_UNSENT_DETAILS)
    if length := _output_tokens(fields):
        row = replace(row, output_tokens=length, force_length=True)
    return replace(row, api=api or row.api)


def _with_body(
    layouts: Layouts,
    values: dict[str, Any],
    body: dict[str, Any],
    force_length: bool,
    api: str | None = None,
) -> DatasetRow:
    """The row of `values`, with every field of `body` that benchd does not set itself."""
    if body.get("continue_final_message") and layouts.reading.options.whole_conversations:
        raise Unusable("the row continues its final message, which cannot be done with turns")
    least = {name: body[name] for name in _LEAST_LENGTHS if name in body}
    layouts.reading.see(values)
    layouts.reading.used.update(dict.fromkeys(least))
    fields = layouts.fields({name: value for name, value in values.items() if name not in least})
    fields.is_body = values is body or bool(body.get("continue_final_message"))
    row = request_row(fields, force_length, api)
    taken = {*OVERRULED_FIELDS, *least, *fields.layout.sent.values(), "function_call"}
    for meaning in _MEANINGS_IN_A_BODY:
        # In a body for the Responses API, `text` is no prompt but the format of the answer.
        keys = fields.keys.get(meaning, ())
        taken.update(key for key in keys if not isinstance(fields.values[key], dict))
    rest = {name: fields.use(name) for name in body if name not in taken} | least
    return replace(row, extra={**row.extra, **rest}) if rest else row


def request_row(fields: Fields, force_length: bool = True, api: str | None = None) -> DatasetRow:
    """A prompt, messages, token IDs, turns or just lengths, with the settings beside them."""
    keys = fields.keys
    pools = fields.layouts.pools or api in POOLING_APIS
    if (pools or "documents" in keys) and (row := pooling_row(fields, api)):
        return replace(row, extra=fields.sent(POOLING_FIELDS))
    media, length = RowMedia(), _output_tokens(fields)
    content = _content(fields, media, length)
    if content is None and (turns := _turn_items(fields)):
        row = _turns_row(turns, fields, length)
    elif content is None and "input_tokens" in keys and fields.key("input_tokens"):
        row = traces.lengths_row(fields)
    elif content is None and fields.key("prompt"):
        raise Unusable("the row's prompt is a number or an object, and not a text or a list")
    else:
        media.add_fields(fields)
        row = DatasetRow(**(content or {}), **media.row_fields(content), output_tokens=length)
        if ("answer" in keys or "output" in keys) and not pools:
            row = _with_answer(row, fields)
        if row.prompt and "context" in keys and fields.is_mapped("context"):
            parts = (_passages(fields.get("context")), row.prompt)
            row = replace(row, prompt="\n\n".join(filter(None, parts)))
        if row.prompt and not row.history:
            row = _with_history(row, fields)
    if "ignore_eos" in keys:
        force_length = any(_is_set(fields.use(key)) for key in keys["ignore_eos"])
    if not force_length:
        row = replace(row, force_length=False)
    if fields.layout.sent or "tools" in keys:
        extra = fields.sent(POOLING_FIELDS if pools else GENERATION_FIELDS)
        row = replace(row, extra={**row.extra, **(extra if pools else with_tools(extra, fields))})
    return _with_system(row, fields)


def _is_set(value: Any) -> bool:
    return bool(value) and not (isinstance(value, str) and value.lower() in ("false", "0", "no"))


def _output_tokens(fields: Fields) -> int | None:
    length = fields.get("output_tokens")
    if length in (-1, -2, "-1", "-2") and fields.key("output_tokens") == "n_predict":
        return None  # llama.cpp's ways to set no limit
    return token_count(length) or None


def _with_answer(row: DatasetRow, fields: Fields) -> DatasetRow:
    """An answer that the user names counts before any other length in the row."""
    for meaning in ("answer", "output"):
        if fields.is_mapped(meaning) and fields.key(meaning) and not row.later_turns:
            length = row.output_tokens if fields.is_mapped("output_tokens") else None
            return replace(row, answer=_passages(fields.get(meaning)), output_tokens=length)
    answer = fields.peek("answer")
    is_text = isinstance(answer, str) or (isinstance(answer, list) and all(map(is_message, answer)))
    if row.answer is None and is_text:
        return replace(row, answer=_passages(fields.get("answer")))
    return row


def _passages(value: Any) -> str:
    """The text of a field, which may also be a list of texts or of messages."""
    if isinstance(value, list):
        return "\n".join(map(_passages, value))
    if is_message(value):
        return "\n".join(message.text for message in Chat([value], RowMedia()).messages)
    return "" if value is None else json_text(value)


def _content(fields: Fields, media: RowMedia, length: int | None) -> dict[str, Any] | None:
    """The fields of a row for what is sent, or None if the row has no text and no token IDs."""
    keys, content = fields.keys, None
    if "messages" in keys and fields.peek("messages"):
        content = _chat(fields.get("messages"), fields, media, length)
    elif "prompt" in keys:
        content = _prompt(fields, media, length)
    if content is None and "texts" in keys and fields.key("texts"):
        fields.name_format("prompts")
        content = {"prompt": "\n".join(several_texts(fields.get("texts")))}
    ids = fields.get("token_ids")
    if not (ids or content) and isinstance(structured(fields.peek("input_tokens")), list):
        ids = fields.get("input_tokens")
    if ids:
        fields.name_format("token IDs")
        return (content or {}) | {"token_ids": integers(ids)}
    return content


def _prompt(fields: Fields, media: RowMedia, length: int | None) -> dict[str, Any] | None:
    for key in fields.keys["prompt"]:
        if isinstance(fields.values[key], (str, list)):
            break
    else:
        return None
    prompt = fields.use(key)
    if fields.layouts.values_are_text and _MESSAGES_IN_A_CELL.match(str(prompt)):
        prompt = structured(prompt)
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str):
        prompt = prompt[0]
    if not (prompt and isinstance(prompt, list)):
        fields.name_format("prompts")
        return {"prompt": text_of(prompt or "")}
    if isinstance(prompt[0], int):
        fields.name_format("token IDs")
        return {"token_ids": integers(prompt)}
    if isinstance(prompt[0], str):
        raise Unusable(
            "the row has a list of texts, which needs api: embeddings or rerank; if each is a "
            "prompt, save the file with one row for each"
        )
    is_one_message = key == "content" and isinstance(prompt[0], dict) and "role" not in prompt[0]
    entries = [{"role": "user", "content": prompt}] if is_one_message else prompt
    return _chat(entries, fields, media, length)


def _chat(entries: Any, fields: Fields, media: RowMedia, length: int | None) -> dict[str, Any]:
    fields.name_format("chat messages")
    chat = Chat(entries, media, as_written=fields.is_body)
    if "images" in fields.keys and fields.peek("images"):
        chat.take_out_image_tags()
    # The row of a session is one turn of it, however much history it repeats.
    if fields.reading.options.whole_conversations and not fields.key("session"):
        return first_request(chat, True, length)
    return last_request(chat, may_prefill=fields.is_body)


def _turn_items(fields: Fields) -> list[Any]:
    if "turns" in fields.keys and fields.key("turns"):
        turns = structured(fields.get("turns"))
        if isinstance(turns, str):
            raise Unusable("the row's turns are not a list in JSON")
        return list(typed(turns, list[Any]))
    numbered = (
        {name: fields.use(key) for name, key in turn.items() if fields.values[key]}
        for turn in fields.layout.numbered
    )
    return [turn for turn in numbered if any(isinstance(each, str) for each in turn.values())]


def _turns_row(turns: list[Any], fields: Fields, length: int | None) -> DatasetRow:
    """MT-Bench's turns are texts. AIPerf's and GuideLLM's are each like a row."""
    layouts, media = fields.layouts.for_turns(not fields.key("turns")), RowMedia()
    rows: list[DatasetRow] = []
    opening: list[Message] = []
    pause = None  # that the turn before asks for after itself
    for turn in turns:
        row = replace(checked(_any_row(turn, layouts)), group=None)
        if isinstance(turn, dict):
            own = layouts.fields(turn)
            delay = traces.delay_of(own)
            row = replace(row, delay=pause if delay is None else delay)
            pause = traces.delay_after(own)
            if (role := turn.get("role")) and role != "user":
                layouts.reading.used["role"] = None
                if role == "assistant" and rows:
                    rows[-1] = replace(rows[-1], answer=row.prompt)
                elif role in ("system", "assistant") and not rows:
                    opening.append(Message(role, row.prompt))
                else:
                    raise Unusable("a later turn is neither the user's nor the assistant's")
                continue
        rows.append(replace(row, output_tokens=row.output_tokens or length))
    if not rows:
        raise Unusable(NO_PROMPT)
    fields.name_format("turns")
    media.add_fields(fields)
    row = joined(rows, fields.reading, in_ticks=True)
    row = replace(row, history=(*opening, *row.history))
    return replace(row, **media.row_fields(), placements=()) if media.count else row
