"""What a family declares, and that nothing outside the families knows of them."""

import re
import subprocess
import sys
from pathlib import Path

import inlaid
from inlaid import Engine
from inlaid.models import registry
from inlaid.models.llama import Llama
from inlaid.prompt import ToolCallFormat, read_tools
from tests import tiny
from tests.driving import dictated

MAY_NAME_FAMILIES = {"models", "npu", "verify", "compat"}
# The packages of the families, and the other names that they go by.
NAMES = {target.split(".")[2].split(":")[0].split("_")[0] for target in registry.BUILT_IN.values()}
NAMES |= {"bailing", "eurobert", "hermes", "idefics", "qwen", "smollm"}
# Values in checkpoints' files: a type of rotary scaling, and a class of tokenizer.
FORMATS_OWN = {("layers/rotary.py", '"llama3"'), ("prompt/sentencepiece.py", '"Llama"')}


def names_in(text):
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text) + re.findall(r"[A-Za-z]+", text)
    return NAMES & {word.lower() for word in words}


def test_no_family_is_named_outside_its_own_packages():
    assert names_in("CompiledJina, SmolVLM2, ERNIE_ID") == {"jina", "smolvlm", "ernie"}
    root, found = Path(inlaid.__file__).parent, {}
    for path in root.rglob("*.py"):
        name, text = path.relative_to(root).as_posix(), path.read_text(encoding="utf-8")
        for file, value in FORMATS_OWN:
            text = text.replace(value, "") if file == name else text
        if name.partition("/")[0] not in MAY_NAME_FAMILIES and (names := names_in(text)):
            found[name] = names
    assert not found


CHAT_THEN_ASK = """
import runpy, sys, inlaid
with inlaid.Engine(sys.argv[-1], device="cpu") as engine:
    engine.chat("hi", max_tokens=1)
assert "pydantic" not in sys.modules  # Typer imports it to read the command's arguments.
runpy.run_module("inlaid", run_name="__main__")
"""


def test_a_plain_question_imports_no_other_family_and_no_library_that_it_does_not_need(llama):
    command = [sys.executable, "-v", "-c", CHAT_THEN_ASK, "ask", "hi", "--max-tokens", "1"]
    command += ["--device", "cpu", "--model", str(llama.folder)]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)
    imported = set(re.findall(r"import '([\w.]+)'", result.stderr))
    families = {target.partition(":")[0] for target in registry.BUILT_IN.values()}
    assert imported & families == {"inlaid.models.llama"}
    libraries = {"llguidance", "jsonschema", "sentencepiece", "onnxruntime"}
    assert not imported & {*libraries, "google.protobuf", "inlaid.npu"}


class Pairs(ToolCallFormat):
    """A call such as `oven heat=7`, whose values take their types from the schema."""

    def parse(self, body, parameters):
        name, *pairs = body.split()
        kinds = parameters[name]["properties"]
        read = {"integer": int, "string": str}
        values = dict(pair.split("=") for pair in pairs)
        return [(name, {key: read[kinds[key]["type"]](text) for key, text in values.items()})]


def test_a_familys_own_format_comes_before_the_known_ones(llama_copy, monkeypatch):
    monkeypatch.setattr(Llama, "call_formats", (Pairs(template_holds=("pairs",)),))
    template = "{# tools <tool_call> pairs #}" + tiny.STRING_TEMPLATE
    tiny.tokenizer(tiny.SPECIAL, template).save_pretrained(llama_copy)
    parameters = {"properties": {"heat": {"type": "integer"}, "mode": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "oven", "parameters": parameters}}]
    with Engine(llama_copy, device="cpu") as engine:
        text = "<tool_call>oven heat=7 mode=7</tool_call>"
        (call,) = dictated(engine, text, read_tools(tools, None)).tool_calls
    assert call["function"] == {"name": "oven", "arguments": '{"heat": 7, "mode": "7"}'}
