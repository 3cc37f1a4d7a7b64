"""Every family runs on the CPU in a process that never imports torch, with the same results."""

import pickle
import subprocess
import sys
from importlib import import_module

import numpy as np

from inlaid import Audio, Image, Video
from tests import families, tiny
from tests.compare import OBSERVED
from tests.families import jina
from tests.families.whisper import babble
from tests.weights.test_lora import DECODER, adapt
from tests.weights.test_quantized import FORMATS, twins

# Makes each call of `calls`, as (folder, engine options, method, arguments, keywords).
PROGRAM = """
import inlaid

def outcome(folder, options, method, arguments, keywords):
    try:
        with inlaid.Engine(folder, **options) as engine:
            result = getattr(engine, method)(*arguments, **keywords)
    except inlaid.InlaidError as error:
        return str(error)
    return result.tolist() if method == "embed" else getattr(result, "logprobs", result)

outcomes = [outcome(*call) for call in calls]
"""
CHILD = """
import pickle, sys
hidden, program, calls = pickle.load(sys.stdin.buffer)
if hidden:
    sys.modules["torch"] = None
exec(program)
assert not sys.modules.get("torch"), "torch was imported"
pickle.dump(outcomes, sys.stdout.buffer)
"""
FEW = OBSERVED | {"max_tokens": 3}
PROMPT = [tiny.token_ids(40)]


def in_child(calls, hidden):
    given = pickle.dumps((hidden, PROGRAM, calls))
    done = subprocess.run([sys.executable, "-c", CHILD], input=given, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def here(calls):
    exec(PROGRAM, names := {"calls": calls})
    return names["outcomes"]


def test_no_family_imports_torch_although_it_is_installed(
    tmp_path, llama, siglip, whisper, text_encoder
):
    cpu, calls = {"device": "cpu"}, []
    for name in families.NAMES:
        family = import_module(f"tests.families.{name}")
        family.write(tmp_path / name)
        calls.append((tmp_path / name, cpu, "chat", [[*family.media(), "Well?"]], FEW))

    frames = [tiny.picture(48, 36, seed) for seed in range(3)]
    inputs = ["a cat", Image(frames[0]), Video(frames)]
    sound = Audio(babble(1), sample_rate=16_000)
    jina.Reference(tmp_path / "jina", "small", jina.TASKS)
    options = cpu | {"processor_options": jina.OPTIONS}
    calls += [
        (siglip.folder, cpu, "embed", [inputs], {}),
        (text_encoder.folder, cpu, "embed", [["a cat"]], {}),
        (whisper.folder, cpu, "transcribe", [sound], {"words": True}),
        (tmp_path / "jina", options, "embed", [[*inputs, sound]], {"task": jina.TASKS[0]}),
        (whisper.folder, cpu, "transcribe", [sound], {"language": "en"}),
    ]

    adapt(llama.reference, tmp_path / "adapter", DECODER)
    beside = cpu | {"lora": {"a": tmp_path / "adapter"}}
    calls += [
        (llama.folder, cpu | {"lora": tmp_path / "adapter"}, "generate", PROMPT, FEW),
        (llama.folder, beside, "generate", PROMPT, FEW | {"adapter": "a"}),
        (llama.folder, cpu | {"precision": "int4"}, "chat", ["hi"], FEW | {"schema": {}}),
    ]
    tiny.text_model(tmp_path / "plain", hidden_size=96, intermediate_size=176)
    for name, recipe in FORMATS.items():
        quantized, _ = twins(tmp_path / "plain", tmp_path / name, *recipe)
        calls.append((quantized, cpu, "generate", PROMPT, FEW))

    expected = here(calls)
    assert not [outcome for outcome in expected if isinstance(outcome, str)]
    assert in_child(calls, hidden=False) == expected


def test_what_needs_torch_says_what_to_install(llama, ming):
    rows = {"embeds": np.ones((4, tiny.TEXT["hidden_size"]))}
    working = [
        (llama.folder, {}, "generate", PROMPT, FEW),
        (ming.folder, {"device": "cpu"}, "generate", [], FEW | rows),
    ]
    failing = [
        (ming.folder, {}, "speak", ["Hello."], {}),
        (llama.folder, {"device": "cuda"}, "generate", PROMPT, FEW),
        (llama.folder, {"tensor_parallel": 2}, "generate", PROMPT, FEW),
    ]
    outcomes = in_child(working + failing, hidden=True)
    assert outcomes[:2] == here([(call[0], {"device": "cpu"}, *call[2:]) for call in working])
    for message in outcomes[2:]:
        assert message.endswith("needs torch, which is not installed; run `pip install torch`")
