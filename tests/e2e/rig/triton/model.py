"""A stand-in model for the real Triton: 50 ms to the first token, then one every 10 ms.

It takes the shape of the configuration that it is given. It stops early unless its length is
forced. A sampling field `fail_after` makes it fail.
"""

import heapq
import itertools
import json
import queue
import threading
import time

import numpy as np
import triton_python_backend_utils as pb

FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
NATURAL_LENGTH, CONTEXT, FIRST_ID, ADAPTERS = 3, 100_000, 1000, (None, 1, 2)


def get(request, name, default=None):
    tensor = pb.get_input_tensor_by_name(request, name)
    return default if tensor is None else tensor.as_numpy().flat[0]


def every(request, *names):
    tensors = (pb.get_input_tensor_by_name(request, name) for name in names)
    return [each for tensor in tensors if tensor is not None for each in tensor.as_numpy().flat]


def length_of(request, sampling):
    names = "max_tokens", "request_output_len", "sampling_param_max_tokens"
    limit = int(next(iter(every(request, *names)), sampling.get("max_tokens", 16)))
    least = max(every(request, "min_length", "min_tokens"), default=0)
    # The token-ID model has no end unless it is given one, and the LLM API cannot be forced.
    if sampling.get("ignore_eos") or every(request, *names[1:]):
        least = limit
    length = min(limit, max(int(least), NATURAL_LENGTH))
    stops = [word.decode() for word in every(request, "stop_words", "sampling_param_stop")]
    stops += sampling.get("stop", [])
    ends = [int(word[1:]) for word in map(str.strip, stops) if word[1:].isdecimal()]
    ends += [each - FIRST_ID for each in every(request, "stop_words_list")[:1]]
    return min([length, *(int(end) for end in ends if end > 0)])


class TritonPythonModel:
    def initialize(self, args):
        config = json.loads(args["model_config"])
        self.batched = config["max_batch_size"] > 0
        self.outputs = {output["name"] for output in config["output"]}
        self.accumulates = "accumulate_tokens" in config["parameters"] or any(
            tensor["name"] == "sampling_param_max_tokens" for tensor in config["input"]
        )
        self.family = pb.MetricFamily(
            "stand_in_total", "What the model did", pb.MetricFamily.COUNTER
        )
        self.counts = {
            what: self.family.Metric({"model": args["model_name"], "what": what})
            for what in ("input", "output", "cancelled", "weights")
        }
        self.uncounted = 0
        self.arrivals = queue.SimpleQueue()
        threading.Thread(target=self.keep_generating, daemon=True).start()

    def execute(self, requests):
        for request in requests:
            self.arrivals.put(self.generate(request, request.get_response_sender()))

    def keep_generating(self):
        """One thread steps every request, so that hundreds of them stay cheap."""
        due, order = [], itertools.count()
        while True:
            try:
                steps = self.arrivals.get(timeout=max(0, due[0][0] - time.time()) if due else None)
            except queue.Empty:
                steps = heapq.heappop(due)[2]
            if (wait := next(steps, None)) is not None:
                heapq.heappush(due, (time.time() + wait, next(order), steps))

    def generate(self, request, sender):
        prompts, ids = every(request, "text_input"), every(request, "input_ids")
        sizes = [len(prompt.split()) + 1 for prompt in prompts] or [len(ids)]
        sampling = json.loads(get(request, "sampling_parameters", "{}"))
        length, beams = length_of(request, sampling), int(get(request, "beam_width", 1))
        streams = any(every(request, "stream", "streaming"))
        excluding = "exclude_input_in_output", "sampling_param_exclude_input_from_output"
        echoes = not (streams or any(every(request, *excluding)))
        if max(sizes) > CONTEXT or get(request, "lora_task_id") not in ADAPTERS:
            sampling |= {"fail_after": 0, "fail_with": "too long, or an unknown adapter"}
        self.counts["input"].increment(sum(sizes))
        self.counts["weights"].increment(float(sum(every(request, "lora_weights"))))
        for token in range(length):
            yield 0.01 if token else 0.05
            if sender.is_cancelled() or token == sampling.get("fail_after"):
                self.counts["cancelled"].increment(int(sender.is_cancelled()))
                error = pb.TritonError(sampling.get("fail_with", "a staged failure"))
                sender.send(pb.InferenceResponse(error=error), flags=FINAL)
                return
            last = token == length - 1
            self.uncounted += len(sizes) * beams
            if last or self.uncounted >= 64:  # counting each token would slow the model
                self.counts["output"].increment(self.uncounted)
                self.uncounted = 0
            said = range(token if streams and not self.accumulates else 0, token + 1)
            for item, size in enumerate(sizes) if streams or last else ():
                if ids:
                    new = [*(ids if echoes else []), *(FIRST_ID + n for n in said)]
                    values = {"output_ids": [new] * beams, "sequence_length": [len(new)] * beams}
                else:
                    text = prompts[item] * echoes + "".join(f" t{n}" for n in said).encode()
                    values = {"text_output": [text] * beams, "batch_index": [item]}
                if get(request, "return_finish_reason", False):
                    values["finish_reason"] = [b"length" if last else b"None"]
                if get(request, "return_num_output_tokens", False):
                    values |= {"num_input_tokens": [size], "num_output_tokens": [len(said)]}
                # The vLLM backend flags its last token; an ensemble sends the flag by itself.
                sender.send(self.response(values), flags=FINAL if last and not self.batched else 0)
        if self.batched:
            sender.send(flags=FINAL)

    def response(self, values):
        tensors = []
        for name in values.keys() & self.outputs:
            kind = np.uint32 if name.startswith("num_") else np.int32
            array = np.array(values[name], object if isinstance(values[name][0], bytes) else kind)
            tensors.append(pb.Tensor(name, array[None] if self.batched else array))
        return pb.InferenceResponse(tensors)
