"""A stand-in model for the real Triton: 50 ms to the first token, then one every 10 ms.

It stops early unless its length is forced. A sampling field `fail_after` makes it fail.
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
NATURAL_LENGTH = 3


def get(request, name, default=None):
    tensor = pb.get_input_tensor_by_name(request, name)
    return default if tensor is None else tensor.as_numpy().flat[0]


class TritonPythonModel:
    def initialize(self, args):
        self.batched = json.loads(args["model_config"])["max_batch_size"] > 0
        self.family = pb.MetricFamily(
            "stand_in_total", "What the model did", pb.MetricFamily.COUNTER
        )
        self.counts = {
            what: self.family.Metric({"model": args["model_name"], "what": what})
            for what in ("input", "output", "cancelled")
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
        prompt_tokens = len(get(request, "text_input").split()) + 1
        sampling = json.loads(get(request, "sampling_parameters", "{}"))
        limit = int(get(request, "max_tokens", sampling.get("max_tokens", 16)))
        least = limit if sampling.get("ignore_eos") else int(get(request, "min_length", 0))
        length = min(limit, max(least, NATURAL_LENGTH))
        counting = get(request, "return_num_output_tokens", False)
        self.counts["input"].increment(prompt_tokens)
        for token in range(length):
            yield 0.01 if token else 0.05
            if sender.is_cancelled() or token == sampling.get("fail_after"):
                self.counts["cancelled"].increment(int(sender.is_cancelled()))
                error = pb.TritonError(sampling.get("fail_with", "a staged failure"))
                sender.send(pb.InferenceResponse(error=error), flags=FINAL)
                return
            last = token == length - 1
            self.uncounted += 1
            if last or self.uncounted == 64:  # counting each token would slow the model
                self.counts["output"].increment(self.uncounted)
                self.uncounted = 0
            text = np.array([f" t{token}".encode()], dtype=object)
            outputs = [pb.Tensor("text_output", text[None] if self.batched else text)]
            if counting:
                reason = b"length" if last else b"None"
                outputs += [
                    pb.Tensor("finish_reason", np.array([reason], dtype=object)),
                    pb.Tensor("num_input_tokens", np.array([prompt_tokens], dtype=np.uint32)),
                    pb.Tensor("num_output_tokens", np.array([1], dtype=np.uint32)),
                ]
            # The vLLM backend flags its last token; an ensemble sends the flag by itself.
            sender.send(
                pb.InferenceResponse(outputs), flags=FINAL if last and not self.batched else 0
            )
        if self.batched:
            sender.send(flags=FINAL)
