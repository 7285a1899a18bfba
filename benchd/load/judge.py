"""For a reply that has ended well: counts what the server did not, and judges the output."""

from benchd.backends.reply import Reply
from benchd.config.probe import Expect
from benchd.core.record import Outcome
from benchd.core.request import Request
from benchd.transport.endpoint import Endpoint
from benchd.transport.failure import Failure
from benchd.workload.expectations import Answer, excerpt, fault_in
from benchd.workload.tokenizer import Tokenizer


def judge(
    request: Request, reply: Reply, expect: Expect, tokenizer: Tokenizer | None, endpoint: Endpoint
) -> None:
    """Raises a Failure for a wrong output."""
    if reply.texts is None:
        return
    text, ids = "".join(reply.texts), reply.token_ids or None
    if tokenizer:
        if ids and not text:
            reply.texts = [text := tokenizer.decode(ids)]
        if not reply.output_tokens:
            counted = len(tokenizer.encode(text)) + len(
                tokenizer.encode("".join(reply.other_texts))
            )
            reply.output_tokens, reply.token_source = counted, "tokenizer"
        if reply.input_tokens is None:
            prompts = (request.text, *request.more_prompts)
            reply.input_tokens = len(request.token_ids) or sum(
                len(tokenizer.encode(p, special=True)) for p in prompts
            )
        ids = ids or (tokenizer.encode(text) if expect.token_ids else None)
    asked = request.output_tokens * reply.sequences
    if fault := fault_in(Answer(text, ids, reply.tokens()[0], asked, reply.finish_reason), expect):
        problem, start = fault
        if start is not None:  # secrets go first: an excerpt could cut one in half
            problem += f", but got {excerpt(endpoint.without_secrets(text).strip(), start)}"
            if expect.of_content and reply.finish_reason == "length":
                problem += f", cut off at the limit of {request.output_tokens} tokens"
        raise Failure(Outcome.WRONG_OUTPUT, problem)
