"""The loads on peers that have no server: transformers, and OpenVINO through optimum-intel.

Each runs this module in its own environment, and answers a line of JSON with another.
"""

import base64
import io
import json
import subprocess
import sys
import time
from contextlib import contextmanager

from benchmarks.race import loads


@contextmanager
def started(python, kind, model, threads):
    command, pipe = [python, "-m", __name__, kind, model, str(threads)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process:
        yield Remote(process)


class Remote:
    def __init__(self, process):
        self.process = process

    def measure(self, load, jpeg):
        asked = json.dumps([load, base64.b64encode(jpeg).decode()])
        print(asked, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


class Library:
    def __init__(self, kind, model, threads):
        import torch
        import transformers

        torch.set_num_threads(int(threads))
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.processor = transformers.AutoProcessor.from_pretrained(model)
        if kind == "openvino":
            from optimum.intel import OVModelForVisualCausalLM

            options = {"INFERENCE_NUM_THREADS": threads}
            self.model = OVModelForVisualCausalLM.from_pretrained(model, ov_config=options)
        else:
            loader = transformers.AutoModelForImageTextToText
            self.model = loader.from_pretrained(model, dtype=torch.bfloat16)

    def photo(self, jpeg):
        from PIL import Image

        start = time.perf_counter()
        content = [{"type": "image"}, {"type": "text", "text": loads.QUESTION}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        pictures = [Image.open(io.BytesIO(jpeg))]
        self._generate(1, **self.processor(text=text, images=pictures, return_tensors="pt"))
        return {loads.PHOTO: time.perf_counter() - start}

    def prefill(self, _):
        tokens = loads.LONG_PROMPT_TOKENS
        return {loads.PREFILL: tokens / self._seconds(1, tokens, 1)}

    def decode(self, _):
        prompt, tokens = loads.SHORT_PROMPT_TOKENS, loads.DECODE_TOKENS
        seconds = self._seconds(1, prompt, tokens) - self._seconds(1, prompt, 1)
        return {loads.DECODE: (tokens - 1) / seconds}

    def crowd(self, _):
        seconds = self._seconds(loads.STREAMS, loads.SHORT_PROMPT_TOKENS, loads.ANSWER_TOKENS)
        return {loads.CROWD: loads.STREAMS * loads.ANSWER_TOKENS / seconds}

    def _seconds(self, streams, prompt, tokens):
        import torch

        ids, start = torch.randint(1000, 30_000, (streams, prompt)), time.perf_counter()
        self._generate(tokens, input_ids=ids, attention_mask=torch.ones_like(ids))
        return time.perf_counter() - start

    def _generate(self, tokens, **inputs):
        limits = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        self.model.generate(**inputs, **limits, do_sample=False, use_cache=True)


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr  # Libraries print.
    library = Library(*sys.argv[1:])
    for load, jpeg in map(json.loads, sys.stdin):
        print(json.dumps(getattr(library, load)(base64.b64decode(jpeg))), file=answers, flush=True)
