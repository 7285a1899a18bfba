"""A probe's keys: its load, what it sends, and what it expects."""

from pathlib import Path
from typing import Annotated, Any, Literal

from benchd.config import flag_syntax
from benchd.config.distributions import (
    length_of,
    turns_of,
)
from benchd.config.keys import Fraction, Key, ListForm, ParsedBy, PathOrName, Seconds
from benchd.config.probe_sections import NO_EXPECTATION, Cancel, Expect, Media, Slo, SystemPrompt
from benchd.config.section import Headers, Section

Api = Literal["chat", "completions", "native", "responses", "messages", "embeddings", "rerank"]
TimeUnit = Literal["s", "ms", "us", "ns"]
Arrival = Literal["poisson", "steady", "gamma"]
Length = Annotated[int | str, ParsedBy(length_of)]
TurnCount = Annotated[int | str, ParsedBy(turns_of)]


class ProbeKeys(Section, frozen=True):
    """keys.py says how to declare a key. `ProbeConfig` checks their values."""

    name: Annotated[str, Key("The probe's name, which is its `probe` label.", workload=False)] = (
        "default"
    )

    # When requests are sent
    rate: Annotated[
        float | None,
        Key(
            "Open loop: requests per second, however slowly the server answers. With `turns`, new "
            "conversations per second.",
            flag="--rate",
            workload=True,
        ),
    ] = None
    stages: Annotated[
        str | None,
        Key(
            "Open loop: ramps and steps of the rate, such as 1..10:1m,5:30s.",
            flag="--stages",
            workload=True,
        ),
    ] = None
    speed: Annotated[
        float | None,
        Key(
            "The replay speed of a traffic trace in `dataset`: 2 is twice as fast.",
            flag="--speed",
            workload=True,
        ),
    ] = None
    arrival: Annotated[
        Arrival | None,
        Key(
            "How an open loop spaces its requests. Default: poisson.",
            flag="--arrival",
            workload=True,
        ),
    ] = None
    burstiness: Annotated[
        float | None,
        Key(
            "The shape of gamma arrivals: 1 is Poisson, and less is burstier.",
            flag="--burstiness",
            workload=True,
        ),
    ] = None
    max_in_flight: Annotated[
        int | None,
        Key(
            "Open loop: requests are skipped while this many are in flight. "
            "Default: rate × timeout, with room for chance overlaps.",
            flag="--max-in-flight",
            workload=False,
        ),
    ] = None
    concurrency: Annotated[
        int | None,
        Key(
            "Closed loop: the number of users, who each wait for their response. With `turns`, "
            "each has one conversation at a time.",
            flag="--concurrency",
            workload=True,
        ),
    ] = None
    interval: Annotated[
        Seconds | None,
        Key(
            "Closed loop: the time between the starts of one user's requests.",
            flag="--interval",
            workload=True,
        ),
    ] = None
    active_hours: Annotated[
        tuple[str, ...],
        ListForm.ONE_OR_MANY,
        Key(
            "When the daemon runs the probe, such as Mon-Fri 08:00-18:00 Europe/Berlin. Default: "
            "always.",
            workload=False,
        ),
    ] = ()

    # What is sent
    api: Annotated[
        Api | None,
        Key(
            "The server's API to use. Default: chat, or native for Triton.",
            flag="--api",
            workload=True,
        ),
    ] = None
    stream: Annotated[
        bool,
        Key(
            "Whether responses are streamed. Without streaming there is a duration, but no time to "
            "first token (TTFT) or time per output token (TPOT).",
            flag="--stream",
            workload=True,
        ),
    ] = True
    compression: Annotated[
        bool,
        Key(
            "Ask the server to compress its responses, as many clients do.",
            flag="--compression",
            workload=True,
        ),
    ] = False
    time_every_chunk: Annotated[
        bool,
        Key(
            "Time every chunk of every stream. Without it, heavy load takes less CPU, and its "
            "chunk gaps come from a sample of the streams.",
            flag="--time-every-chunk",
            workload=False,
        ),
    ] = False
    input_tokens: Annotated[
        Length | None,
        Key(
            "Tokens in each prompt, including the chat template: a number, or a distribution "
            "such as normal(128,20). Default: 64.",
            flag="--input-tokens",
            workload=True,
        ),
    ] = None
    prefix_tokens: Annotated[
        int,
        Key(
            "How many of the input tokens are the same in every prompt, to exercise the prefix "
            "cache. Default: 0.",
            flag="--prefix-tokens",
            workload=True,
        ),
    ] = 0
    prefix_groups: Annotated[
        int,
        Key(
            "With `prefix_tokens`: how many different shared prefixes there are. Default: 1.",
            flag="--prefix-groups",
            workload=True,
        ),
    ] = 1
    output_tokens: Annotated[
        Length | None,
        Key(
            "Tokens to generate for each request: a number or a distribution. Default: the "
            "dataset's own lengths, or 16.",
            flag="--output-tokens",
            workload=True,
        ),
    ] = None
    prompt: Annotated[
        str | None,
        Key(
            "One prompt to use for every request, in place of random words.",
            flag="--prompt",
            workload=True,
        ),
    ] = None
    dataset: Annotated[
        Path | None,
        Key(
            "A file of prompts, or a trace. Its format is recognized from its content.",
            flag="--dataset",
            workload=True,
        ),
    ] = None
    field: Annotated[
        dict[str, str],
        Key(
            "Which of the dataset's fields has which meaning, such as prompt=question. An empty "
            "name ignores a field.",
            flag="--field",
            workload=False,  # it changes the rows, whose digest is part of the workload
            parse_flag=flag_syntax.dataset_field,
            repeatable=True,
            metavar="MEANING=NAME",
        ),
    ] = {}
    time_unit: Annotated[
        TimeUnit | None,
        Key(
            "The unit of a trace's timestamps. Default: inferred from the file.",
            flag="--time-unit",
            workload=False,
        ),
    ] = None
    block_tokens: Annotated[
        int | None,
        Key(
            "The tokens that each of a trace's hash_ids stands for. Default: inferred from the "
            "file.",
            flag="--block-tokens",
            workload=False,
        ),
    ] = None
    min_input_tokens: Annotated[
        int | None,
        Key(
            "Skip the dataset's rows whose prompt has fewer tokens than this.",
            flag="--min-input-tokens",
            workload=True,
        ),
    ] = None
    max_input_tokens: Annotated[
        int | None,
        Key(
            "Skip the dataset's rows whose prompt has more tokens than this.",
            flag="--max-input-tokens",
            workload=True,
        ),
    ] = None
    min_output_tokens: Annotated[
        int | None,
        Key(
            "Skip the dataset's rows whose answer has fewer tokens than this.",
            flag="--min-output-tokens",
            workload=True,
        ),
    ] = None
    max_output_tokens: Annotated[
        int | None,
        Key(
            "Skip the dataset's rows whose answer has more tokens than this.",
            flag="--max-output-tokens",
            workload=True,
        ),
    ] = None
    system: Annotated[
        SystemPrompt | None,
        Key(
            "A system prompt, as text or {file: PATH}. It is the same in every request, so the "
            "server's cache holds it. Its tokens are in addition to `input_tokens`.",
            flag="--system",
            workload=True,
            parse_flag=flag_syntax.text_or_file,
            metavar="TEXT|@FILE",
        ),
    ] = None
    warm_system: Annotated[
        bool,
        Key(
            "Leave a dataset's system messages and tools unchanged, so that the server's cache "
            "holds them. The unique words then go in the user's first message.",
            flag="--warm-system",
            workload=True,
        ),
    ] = False
    turns: Annotated[
        TurnCount | None,
        Key(
            "Requests in each conversation: a number, a distribution, or all for a dataset's own. "
            "Each carries the server's earlier answers. Default: 1.",
            flag="--turns",
            workload=True,
            metavar="N|all",
        ),
    ] = None
    think_time: Annotated[
        Seconds | None,
        Key(
            "The pause between an answer and the next turn. Default: the dataset's, or none.",
            flag="--think-time",
            workload=True,
        ),
    ] = None
    session_header: Annotated[
        str | None,
        Key(
            "A header in which to send each conversation's ID, such as X-Session-ID, for a router "
            "that keeps a conversation on one replica.",
            flag="--session-header",
            workload=True,
            metavar="NAME",
        ),
    ] = None
    image_folder: Annotated[
        Path | None,
        Key(
            "The directory of the images that the dataset names. Default: the dataset's directory.",
            flag="--image-folder",
            workload=False,
        ),
    ] = None
    repeat: Annotated[
        bool,
        Key(
            "Send prompts exactly as they are, without the unique first words that keep them out "
            "of the server's cache.",
            flag="--repeat",
            workload=True,
        ),
    ] = False
    seed: Annotated[
        int,
        Key(
            "Seeds the order of dataset rows, the drawn lengths and, with --workers or --shard, "
            "the arrival times. Default: 0.",
            flag="--seed",
            workload=True,
        ),
    ] = 0
    tokenizer: Annotated[
        PathOrName | None,
        Key(
            "A tokenizer's directory or Hugging Face name, "
            "for a server that reports no token counts.",
            flag="--tokenizer",
            workload=False,
        ),
    ] = None
    images: Annotated[
        Media | None,
        Key(
            "Images to attach: a size to generate, such as 512x512, a file or a directory.",
            flag="--images",
            workload=True,
            metavar="SIZE|PATH",
        ),
    ] = None
    audio: Annotated[
        Media | None,
        Key(
            "Audio to attach: a length to generate, such as 5s, a file or a directory.",
            flag="--audio",
            workload=True,
            metavar="LENGTH|PATH",
        ),
    ] = None
    models: Annotated[
        dict[str, float],
        Key(
            "A mix of models or adapters, each with its weight, such as base=3,lora=1.",
            flag="--models",
            workload=True,
            parse_flag=flag_syntax.model_weights,
            metavar="NAME=WEIGHT,...",
        ),
    ] = {}
    batch_size: Annotated[
        int,
        Key(
            "Texts in each embeddings or rerank request, or prompts for a Triton ensemble over "
            "gRPC. Default: 1.",
            flag="--batch-size",
            workload=True,
        ),
    ] = 1
    cancel: Annotated[
        Cancel | None,
        Key(
            "Cancel a share of the requests after a time or a number of tokens, such as "
            "10%@500ms or 10%@5tokens.",
            flag="--cancel",
            workload=True,
            parse_flag=flag_syntax.cancellation,
            metavar="SHARE@WHEN",
        ),
    ] = None
    extra: Annotated[
        dict[str, Any],
        Key(
            "More fields for each request, such as temperature=0. A null removes a field.",
            flag="--extra",
            workload=True,
            parse_flag=flag_syntax.request_field,
            repeatable=True,
            metavar="KEY=VALUE",
        ),
    ] = {}
    headers: Annotated[
        Headers, Key("HTTP headers for this probe, in addition to the target's.", workload=False)
    ] = {}

    # How a request is judged
    timeout: Annotated[
        Seconds,
        Key(
            "The longest that a whole request may take, including connecting. Default: 60s.",
            flag="--timeout",
            workload=False,
        ),
    ] = Seconds(60.0)
    slo: Annotated[
        Slo,
        Key(
            "The service level objective: bounds on ttft, tpot or duration within which a "
            "request is good, such as ttft=500ms.",
            flag="--slo",
            workload=False,
            parse_flag=flag_syntax.slo_bound,
            repeatable=True,
            metavar="SIGNAL=BOUND",
        ),
    ] = Slo()
    objective: Annotated[
        Fraction,
        Key(
            "The share of requests that should be good, which means successful and within `slo`. "
            "The daemon's states, alerts and notifications judge by it. Default: 99%.",
            workload=False,
        ),
    ] = Fraction(0.99)
    expect: Annotated[
        Expect,
        Key(
            "What each answer must be, such as contains=Paris, pattern=REGEX, json, schema, "
            "tool_call=NAME or length.",
            flag="--expect",
            workload=False,
            parse_flag=flag_syntax.expectation,
            repeatable=True,
            metavar="CHECK[=VALUE]",
        ),
    ] = NO_EXPECTATION
