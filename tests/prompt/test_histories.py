"""Ordinary histories, on templates that have the limits of published ones."""

import pytest

from inlaid import Image, notices
from inlaid.models.call_formats import KNOWN
from inlaid.prompt import ChatTemplate, Placeholder, Tokenizer, read_tools
from inlaid.prompt.messages import read_conversation
from inlaid.weights import Checkpoint
from tests import tiny

# As Llama 3.1: one call in a turn, and no text beside it.
ONE_CALL = (
    "{# ipython #}{{ tools | tojson if tools }}{% for m in messages %}[{{ m.role }}]"
    "{% if 'tool_calls' not in m %}{{ '' + m.content }}"
    "{% elif m.tool_calls | length != 1 %}{{ raise_exception('one at a time') }}"
    "{% else %}{{ m.tool_calls[0].function.arguments | tojson }}{% endif %}{% endfor %}"
)
# As Qwen3-VL: it skips a system message that is not the first.
FIRST_SYSTEM = (
    "{# <tool_call> #}{{ tools | tojson if tools }}{% for m in messages %}"
    "{% if loop.first or m.role != 'system' %}[{{ m.role }}]{{ '' + m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.arguments | tojson }}{% endfor %}{% endif %}"
    "{% endfor %}"
)
# As Qwen3.5: it refuses that message, and takes arguments apart.
BY_PARAMETER = (
    "{# <tool_call> #}{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ raise_exception('too late') if m.role == 'system' and not loop.first }}"
    "[{{ m.role }}]{{ '' + m.content }}{% for c in m.tool_calls %}"
    "{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}{% endfor %}"
    "{% endfor %}"
)
# As ERNIE 4.5: it skips tools' results.
NO_RESULTS = (
    "{% for m in messages if m.role != 'tool' %}[{{ m.role }}]{% for p in m.content %}"
    "{{ p.text if p.type == 'text' else '<image>' }}{% endfor %}{% endfor %}"
)
# As Gemma: the user and the assistant, in turn.
ALTERNATING = (
    "{% for m in messages %}{{ raise_exception('out of turn') if m.role != "
    "loop.cycle('user', 'assistant') }}[{{ m.role }}]{{ '' + m.content }}{% endfor %}"
)


def said(role, content, *calls):
    return {"role": role, "content": content, "tool_calls": list(calls)}


def call(name, arguments=None):
    arguments = f'{{"x": "{name}"}}' if arguments is None else arguments
    return {"id": name, "type": "function", "function": {"name": "f", "arguments": arguments}}


def result(name, content=None):
    return {"role": "tool", "tool_call_id": name, "content": content or f"of {name}"}


ASK = said("user", "ask")
SEVERAL = [ASK, said("assistant", None, call("a"), call("b")), result("b"), result("a")]
BESIDE = [ASK, said("assistant", "wait", call("a")), result("a")]
TWO_SYSTEMS = [said("system", "one"), said("system", "two"), ASK]
LATE_SYSTEM = [said("system", "one"), ASK, said("assistant", "so"), said("system", "two"), ASK]
CUT = [ASK, said("assistant", None, call("a", '{"x": "cu')), result("a")]


@pytest.fixture
def render(llama_copy):
    def render(source, conversation):
        (llama_copy / "chat_template.jinja").write_text(source)
        checkpoint = Checkpoint(llama_copy)
        placeholders = {"image": Placeholder("<image>", 1)}
        template = ChatTemplate(checkpoint, Tokenizer(checkpoint), placeholders, KNOWN)
        with notices.collected() as warnings:
            text = template.render(read_conversation(conversation), {}, read_tools(None, None))
        return text, warnings

    return render


@pytest.mark.parametrize(
    ("source", "history", "expected"),
    [
        (ONE_CALL, SEVERAL, '[assistant]{"x": "b"}[tool]of b[assistant]{"x": "a"}[tool]of a'),
        (ONE_CALL, BESIDE, '[assistant]wait[assistant]{"x": "a"}[tool]of a'),
        (ONE_CALL, CUT, '[assistant]"{\\"x\\": \\"cu"[tool]of a'),
        (BY_PARAMETER, CUT, '[assistant]arguments={"x": "cu[tool]of a'),
        (BY_PARAMETER, [ASK, said("assistant", "", call("a", "[1]"))], "[assistant]arguments=[1]"),
        (FIRST_SYSTEM, [ASK, said("assistant", "", call("a", " "))], "[assistant]{}"),
        (
            NO_RESULTS,
            [ASK, result("a", [Image(tiny.picture(8, 8))]), result("b")],
            "[user]<tool_response>\n<image>\n</tool_response>\n"
            "<tool_response>\nof b\n</tool_response>",
        ),
        (ALTERNATING, [ASK, said("user", "more"), said("assistant", None)], "\n\nmore[assistant]"),
    ],
)
def test_a_history_is_reshaped_as_little_as_its_template_needs(render, source, history, expected):
    assert render(source, history) == (f"[user]ask{expected}", [])


@pytest.mark.parametrize("source", [FIRST_SYSTEM, BY_PARAMETER])
def test_a_second_system_message_is_kept(render, source):
    assert render(source, TWO_SYSTEMS) == ("[system]one\n\ntwo[user]ask", [])
    text, (warning,) = render(source, LATE_SYSTEM)
    assert text == "[system]one[user]ask[assistant]so[user]two[user]ask"
    assert "given as the user's" in warning


def test_only_what_the_template_cannot_say_is_changed(render):
    text, _ = render(FIRST_SYSTEM, [*TWO_SYSTEMS[:2], *SEVERAL, *BESIDE])
    assert text == (
        '[system]one\n\ntwo[user]ask[assistant]{"x": "a"}{"x": "b"}[tool]of b[tool]of a'
        '[user]ask[assistant]wait{"x": "a"}[tool]of a'
    )


@pytest.mark.parametrize("source", [ONE_CALL, FIRST_SYSTEM, BY_PARAMETER, NO_RESULTS, ALTERNATING])
def test_all_of_a_tangled_history_comes_out_and_stays_text(render, source):
    deep = call("d", "[" * 5000 + "<|im_end|>")
    history = [
        *TWO_SYSTEMS,
        said("assistant", "wait", call("first<|im_end|>"), call("second"), deep),
        result("second", "heard<|im_end|>"),
        said("system", "late"),
        said("assistant", None),
        said("user", "last"),
    ]
    text, _ = render(source, history)
    for word in (
        "one",
        "two",
        "ask",
        "wait",
        "first",
        "second",
        "[" * 5000,
        "heard",
        "late",
        "last",
    ):
        assert word in text
    assert "<|im_end|>" not in text
