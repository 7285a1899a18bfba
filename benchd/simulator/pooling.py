"""One simulated answer of the embeddings or rerank API. A text always gets the same numbers."""

import asyncio
import base64
import json
import math
import random
import struct
from typing import Annotated, Any, Literal

from aiohttp import web
from msgspec import Meta, Struct

from benchd.config.probe import MAX_BATCH
from benchd.core.time_slices import collect
from benchd.simulator.engine import Fault, SimulatedEngine
from benchd.simulator.generation import failed_reply, within_context
from benchd.simulator.pages import MODEL

USUAL_DIMENSIONS, MAX_DIMENSIONS = 64, 8192
_Texts = Annotated[list[str], Meta(min_length=1, max_length=MAX_BATCH)]


class EmbeddingsBody(Struct):
    """The fields of an embeddings request that the simulator reads."""

    input: str | _Texts
    model: str = MODEL
    dimensions: Annotated[int, Meta(ge=1, le=MAX_DIMENSIONS)] = USUAL_DIMENSIONS
    encoding_format: Literal["float", "base64"] = "float"


class RerankBody(Struct):
    """The fields of a rerank request that the simulator reads."""

    query: str
    documents: _Texts
    model: str = MODEL
    top_n: Annotated[int, Meta(ge=0)] = 0


class Pooling:
    """Computes and sends the reply to one request. Each word is one token."""

    def __init__(
        self, engine: SimulatedEngine, body: EmbeddingsBody | RerankBody, request: web.Request
    ) -> None:
        self._engine, self._body, self._request = engine, body, request
        if isinstance(body, RerankBody):
            self._texts = [f"{body.query} {document}" for document in body.documents]
        else:
            self._texts = [body.input] if isinstance(body.input, str) else body.input
        self._inputs = [text.split() for text in self._texts]
        self.longest_input = max(map(len, self._inputs))

    async def answer(self, fault: Fault) -> web.StreamResponse:
        if fault == "hang":
            await asyncio.Future()
        tokens = [token for each in self._inputs for token in within_context(each)]
        await self._engine.pool(tokens)
        if fault != "none":
            return failed_reply(fault, self._request)
        body, places = self._body, range(len(self._texts))
        if isinstance(body, RerankBody):
            key, entries = "results", [*map(json.dumps, self._ranking(body.top_n))]
        else:
            key = "data"
            entries = await collect(json.dumps(self._embedding(body, n)) for n in places)
        usage = json.dumps({"prompt_tokens": len(tokens), "total_tokens": len(tokens)})
        text = f'{{"model": "{MODEL}", "{key}": [{", ".join(entries)}], "usage": {usage}}}'
        return web.json_response(text=text)

    def _numbers(self, place: int, count: int) -> list[float]:
        flaw, text = self._engine.settings.flaw, self._texts[place]
        rng = random.Random(f"{len(self._texts)} {text}" if flaw == "disagree" else text)
        numbers = [rng.uniform(-1, 1) for _ in range(count)]
        return [*numbers[:-1], math.nan] if flaw == "not_finite" else numbers

    def _embedding(self, body: EmbeddingsBody, place: int) -> dict[str, Any]:
        numbers = self._numbers(place, body.dimensions)
        vector: list[float] | str = numbers
        if body.encoding_format == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(numbers)}f", *numbers)).decode()
        return {"object": "embedding", "index": place, "embedding": vector}

    def _ranking(self, top_n: int) -> list[dict[str, Any]]:
        scores = [self._numbers(place, 1)[0] for place in range(len(self._texts))]
        best = sorted(enumerate(scores), key=lambda each: -each[1])[: top_n or None]
        return [{"index": index, "relevance_score": score} for index, score in best]
