"""Conversations with Aria, ERNIE 4.5 VL and Inkling, in the form of their published templates.

The templates here are short stand-ins that write the same text. Their facts come from third-party
copies on GitHub: Aria's tokenizer configs in hlky/dinoml_v2, and the templates of ERNIE's PT model
and of Inkling as translated in approximatelabs/affordance. ERNIE's tokens are from a print-out in
ai-bot-pro/achatbot, and its calls from PaddleFormers. The vocabularies are made up.
"""

import json
from itertools import groupby

import pytest

from inlaid import Audio, Engine, Image, Video
from inlaid.prompt import Tools, read_tools
from inlaid.tasks.chat import prepare_chat
from tests import tiny
from tests.driving import dictated
from tests.families import aria, ernie, inkling
from tests.prompt.test_sentencepiece import LLAMA, write_model

PICTURE = Image(tiny.picture(30, 20))
ROOMY = {"vocab_size": 640, "eos_token_id": 2}  # For a SentencePiece model of 600 pieces.
TOOLS = [{"type": "function", "function": {"name": "oven"}}]
CALL = {"id": "a", "function": {"name": "oven", "arguments": '{"heat": 9, "fan": true}'}}

# Its results must be strings, and its arguments objects. Any string is a message, even "".
INKLING_TEMPLATE = """
{%- macro send(author, kind, body) -%}
  <|message_{{ author }}<|content_{{ kind }}|>{{ body }}<|end_message|>
{%- endmacro -%}
{%- macro tight(x) %}{{ x | tojson(sort_keys=true, separators=(",", ":")) }}{% endmacro -%}
{%- set calls = messages | map(attribute="tool_calls", default=[]) | sum(start=[]) -%}
{%- set first = messages | rejectattr("role", "eq", "system") | first -%}
{{ send("system|>tool_declare", "xml", tight(tools | map(attribute="function") | list)) if tools }}
{%- for m in messages -%}
  {%- set who = m.role.replace("assistant", "model") ~ "|>" -%}
  {%- set effort = "Thinking effort level: " ~ reasoning_effort | default(0.9) -%}
  {{ send("system|>", "text", effort) if m is sameas first }}
  {{- send(who, "thinking", m.reasoning_content) if m.reasoning_content }}
  {%- if m.role == "tool" -%}
    {%- set call = calls | selectattr("id", "eq", m.tool_call_id) | first -%}
    {{ send(who ~ call.function.name, "text", m.content if m.content is string else "") }}
  {%- else -%}
    {%- for p in ([{"type": "text", "text": m.content}] if m.content is string else m.content) -%}
      {{ send(who, "text", p.text) if p.type == "text" }}
      {{- send(who, "image", "<|unused_200054|>") if p.type == "image" }}
      {{- send(who, "audio_input", "<|unused_200053|><|audio_end|>") if p.type == "audio" }}
    {%- endfor -%}
  {%- endif -%}
  {%- for f in m.tool_calls | default([]) | map(attribute="function") -%}
    {%- set body = '{"name":"%s","args":%s}' % (f.name, tight(dict(f.arguments))) -%}
    {{ send(who ~ f.name, "invoke_tool_json", body) }}
  {%- endfor -%}
  {{ "<|content_model_end_sampling|>" if m.role == "assistant" }}
{%- endfor %}<|message_model|>{# <|content_thinking|> #}"""
# It passes over calls and their results.
ERNIE_TEMPLATE = """
{%- set seen = namespace(kinds=[]) %}<|begin_of_sentence|>
{%- for m in messages if m.role != "tool" -%}
  {{ {"user": "User: ", "assistant": "\\nAssistant: "}[m.role] }}
  {{- "<think>\\n%s\\n</think>\\n\\n" % m.reasoning_content if m.reasoning_content }}
  {%- for p in ([{"type": "text", "text": m.content}] if m.content is string else m.content) -%}
    {%- set seen.kinds = seen.kinds + [p.type] -%}
    {%- set n = seen.kinds.count(p.type) -%}
    {%- if p.type == "image" %}Picture {{ n }}:<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>
    {%- elif p.type == "video" %}Video {{ n }}:<|VIDEO_START|><|video@placeholder|><|VIDEO_END|>
    {%- else %}{{ p.text }}{% endif -%}
  {%- endfor -%}
  {{ {"system": "\\n", "assistant": "<|end_of_sentence|>"}[m.role] }}
{%- endfor -%}
{{ "\\nAssistant: <think>" }}{{ "\\n\\n</think>\\n\\n" if enable_thinking is false }}"""


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def prompt_of(engine, messages, tools=None, **options):
    """As text, with one placeholder for each item."""
    service = engine._service
    prompt = prepare_chat(service, messages, read_tools(tools, None), options, {}).prompt
    media = {prompt.token_ids[span.start] for span in prompt.spans}
    runs = [[i] if i in media else list(run) for i, run in groupby(prompt.token_ids)]
    return service.tokenizer.decode([i for run in runs for i in run], keep_controls=True)


def answer_to(engine, written):
    reply = dictated(engine, written, read_tools(TOOLS, None), max_tokens=200)
    calls = [json.loads(call["function"]["arguments"]) for call in reply.tool_calls]
    assert reply.finish_reason == ("tool_calls" if calls else "stop")
    return reply.reasoning.strip(), reply.text, calls


def block(author, kind, body, name=""):
    return f"<|message_{author}|>{name}<|content_{kind}|>{body}<|end_message|>"


MODEL, DONE = "<|message_model|>", "<|content_model_end_sampling|>"
THOUGHT, TEXT = block("model", "thinking", "Hm"), block("model", "text", "On it")
INVOKED = block("model", "invoke_tool_json", '{"name":"oven","args":{"fan":true,"heat":9}}', "oven")


@pytest.fixture(scope="module")
def inkling_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inkling")
    inkling.write(folder)
    special = [*inkling.SPECIAL, "<|message_tool|>", "<|content_xml|>"]
    tiny.tokenizer(special, INKLING_TEMPLATE).save_pretrained(folder)
    tiny.write_json(folder / "tokenizer_config.json", eos_token=None)
    (folder / "generation_config.json").unlink()  # Only config.json names the end.
    tiny.write_json(folder / "config.json", eos_token_id=tiny.END)
    with Engine(folder, device="cpu") as engine:
        yield engine


def test_inkling_gets_a_message_for_each_part(inkling_engine):
    sound = Audio(inkling.sound(2000), sample_rate=16_000)
    messages = [
        said("system", "Be brief"),
        said("user", [PICTURE, "And", sound]),
        said("assistant", "On it", reasoning_content="Hm"),
        said("user", "Well?"),
    ]
    assert prompt_of(inkling_engine, messages, reasoning_effort=0.2) == "".join(
        [
            block("system", "text", "Be brief"),
            block("system", "text", "Thinking effort level: 0.2"),
            block("user", "image", "<|unused_200054|>"),
            block("user", "text", "And"),
            block("user", "audio_input", "<|unused_200053|><|audio_end|>"),
            *(THOUGHT, TEXT, DONE),
            *(block("user", "text", "Well?"), MODEL),
        ]
    )


def after_a_call(result, text="On it"):
    call = said("assistant", text, reasoning_content="Hm", tool_calls=[CALL])
    return [said("user", [PICTURE, "Bake"]), call, said("tool", result, tool_call_id="a")]


@pytest.mark.parametrize("result", ["Hot", [{"type": "text", "text": "Hot"}]])
def test_inklings_call_and_result_bear_the_functions_name(inkling_engine, result):
    prompt = prompt_of(inkling_engine, after_a_call(result), TOOLS)
    assert prompt.startswith("<|message_system|>tool_declare<|content_xml|>[")
    assert block("user", "image", "<|unused_200054|>") in prompt
    hot = block("tool", "text", "Hot", "oven")
    assert prompt.endswith(THOUGHT + TEXT + INVOKED + DONE + hot + MODEL)


@pytest.mark.parametrize("text", [None, ""])
def test_inklings_call_without_text_gets_no_empty_message(inkling_engine, text):
    assert THOUGHT + INVOKED + DONE in prompt_of(inkling_engine, after_a_call("Hot", text), TOOLS)


def test_a_picture_in_inklings_result_is_given_as_the_users(inkling_engine):
    prompt = prompt_of(inkling_engine, after_a_call([PICTURE]), TOOLS)
    assert block("user", "image", "<|unused_200054|>") in prompt.partition(DONE)[2]


@pytest.mark.parametrize(
    ("written", "thought", "text", "calls"),
    [
        (TEXT, "", "On it", 0),
        (THOUGHT + TEXT, "Hm", "On it", 0),
        (INVOKED, "", "", 1),
        (TEXT + INVOKED.replace("oven", "", 1), "", "On it", 1),
        (THOUGHT + TEXT + INVOKED + INVOKED, "Hm", "On it", 2),
        (TEXT + THOUGHT + INVOKED, "Hm", "On it", 1),
        (INVOKED + THOUGHT + INVOKED, "Hm", "", 2),
    ],
)
def test_inklings_answers_are_told_apart(inkling_engine, written, thought, text, calls):
    answer = answer_to(inkling_engine, written.removeprefix(MODEL) + DONE + "More")
    assert answer == (thought, text, [{"fan": True, "heat": 9}] * calls)


@pytest.fixture(scope="module")
def ernie_engine(tmp_path_factory):
    """It has `tokenizer.model` alone, and the tokens of media follow that file's."""
    folder = tmp_path_factory.mktemp("ernie")
    ernie.write(folder, ROOMY)
    markers = [f"{kind}_{side}" for kind in ("image", "video") for side in ("start", "end")]
    ids = {f"{name}_token_id": 601 + i for i, name in enumerate(markers)}
    ernie.publish(folder, im_patch_id=600, **ids)
    for name in ("chat_template.jinja", "generation_config.json"):
        (folder / name).unlink()
    added = [f"<|{name.upper()}|>" for name in ("image_placeholder", *markers)]
    tiny.write_json(folder / "added_tokens.json", **{text: 600 + i for i, text in enumerate(added)})
    symbols = ["<|begin_of_sentence|>", "<|end_of_sentence|>", "<think>", "</think>"]
    write_model(
        folder,
        LLAMA | {"add_dummy_prefix": False, "user_defined_symbols": symbols},
        tokenizer_class="Ernie4_5_VLTokenizer",
        **{"cls_token": symbols[0], "sep_token": symbols[1], "eos_token": "</s>"},
        additional_special_tokens=added,
        chat_template=ERNIE_TEMPLATE,
    )
    with Engine(folder, device="cpu") as engine:
        yield engine


def test_ernie_numbers_its_media_and_thinks_unless_told_not_to(ernie_engine):
    messages = [
        said("system", "Be brief"),
        said("user", [PICTURE, Video([tiny.picture(30, 20)] * 3), "So?"]),
        said("assistant", "Yes", reasoning_content="Hm"),
        said("user", [PICTURE]),
    ]
    picture, video = (f"<|{x}_START|><|IMAGE_PLACEHOLDER|><|{x}_END|>" for x in ("IMAGE", "VIDEO"))
    expected = (
        f"<|begin_of_sentence|>Be brief\nUser: Picture 1:{picture}Video 1:{video}So?\n"
        "Assistant: <think>\nHm\n</think>\n\nYes<|end_of_sentence|>"
        f"User: Picture 2:{picture}\nAssistant: <think>"
    )
    assert prompt_of(ernie_engine, messages) == expected
    assert prompt_of(ernie_engine, messages, enable_thinking=False) == f"{expected}\n\n</think>\n\n"


def test_a_template_may_know_media_only_by_openais_types(tmp_path):
    ernie.write(tmp_path)
    ernie.publish(tmp_path)
    template = ERNIE_TEMPLATE.replace('"image"', '"image_url"').replace('"video"', '"video_url"')
    (tmp_path / "chat_template.jinja").write_text(template)
    with Engine(tmp_path, device="cpu") as engine:
        prompt = prompt_of(engine, [PICTURE, Video([tiny.picture(30, 20)])])
    assert "Picture 1:<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>Video 1:" in prompt


def test_ernie_is_told_of_tools_that_its_template_passes_over(ernie_engine):
    prompt = prompt_of(ernie_engine, after_a_call("Hot"), TOOLS)
    assert '{"name": "oven"}' in prompt.partition("User: ")[0]
    assert prompt.endswith(
        'On it<tool_call>{"name": "oven", "arguments": {"heat": 9, "fan": true}}</tool_call>'
        "<|end_of_sentence|>User: <tool_response>\nHot\n</tool_response>\nAssistant: <think>"
    )


@pytest.mark.parametrize("end", ["</s>", "<|end_of_sentence|>"])
def test_ernies_answers_are_told_apart(ernie_engine, end):
    call = '<tool_call>\n{"name": "oven", "arguments": {"heat": 9}}\n</tool_call>\n'
    assert answer_to(ernie_engine, f"\nHm\n</think>\n\nYes{end}More") == ("Hm", "Yes", [])
    calls = answer_to(ernie_engine, f"\nHm\n</think>\n\n{call}{call}{end}More")
    assert calls == ("Hm", "", [{"heat": 9}] * 2)


@pytest.fixture(scope="module", params=["current", "legacy"])
def layout(request):
    return request.param


@pytest.fixture(scope="module")
def aria_engine(layout, tmp_path_factory):
    """The line break, digits and markers are symbols of `tokenizer.model`. The current config also
    lists them as added tokens. Neither names an end."""
    folder = tmp_path_factory.mktemp("aria")
    symbols = ["<|img|>", "<fim_prefix>", "<fim_suffix>", "\n", *"0123456789"]
    aria.write(folder, ROOMY, image_token_index=3)
    (folder / "chat_template.jinja").unlink()
    added = {3 + i: {"content": text, "special": not i} for i, text in enumerate(symbols)}
    write_model(
        folder,
        LLAMA | {"user_defined_symbols": symbols},
        **{"tokenizer_class": "LlamaTokenizer", "legacy": True, "add_prefix_space": True},
        **{"add_bos_token": False, "bos_token": None, "eos_token": None},
        added_tokens_decoder=added if layout == "current" else {},
        chat_template=aria.TEMPLATE,
    )
    with Engine(folder, device="cpu") as engine:
        yield engine


def test_aria_gets_a_space_after_each_added_token(aria_engine, layout):
    messages = [said("system", "Be brief"), said("user", [PICTURE, "So?"]), said("assistant", "2x")]
    expected = (  # A tilde marks where the current config adds a space.
        "<|im_start|>system\n~Be brief<|im_end|>\n~"
        "<|im_start|>user\n<fim_prefix><|img|><fim_suffix>~So?<|im_end|>\n~"
        "<|im_start|>assistant\n2~x<|im_end|>\n~"
        "<|im_start|>user\n~Why<|im_end|>\n~<|im_start|>assistant\n"
    )
    prompt = prompt_of(aria_engine, [*messages, said("user", "Why")])
    assert prompt == expected.replace("~", " " if layout == "current" else "")


def test_arias_answer_ends_at_plain_text_and_its_digits_fit_a_schema(aria_engine):
    assert answer_to(aria_engine, "Yes<|im_end|>More") == ("", "Yes", [])
    assert dictated(aria_engine, "", Tools(), schema={"const": 2024}).text == "2024"
