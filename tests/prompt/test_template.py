import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from inlaid import Image, InlaidError, Video
from inlaid.prompt import ChatTemplate, Placeholder, Tokenizer, Tools
from inlaid.prompt.messages import read_conversation
from inlaid.weights import Checkpoint
from tests import tiny

PLACEHOLDERS = {"image": Placeholder("<image>", 1), "video": Placeholder("<video>", 1)}
PICTURE = tiny.picture(8, 8)


@pytest.fixture
def render(llama_copy):
    def render(source, conversation, **options):
        (llama_copy / "chat_template.jinja").write_text(source)
        checkpoint = Checkpoint(llama_copy)
        template = ChatTemplate(checkpoint, Tokenizer(checkpoint), PLACEHOLDERS)
        return template.render(read_conversation(conversation), options, Tools())

    return render


def test_a_template_without_a_branch_for_video_still_gets_it(render):
    text = render(tiny.PARTS_TEMPLATE, [Image(PICTURE), "and", Video([PICTURE])])
    assert "user: <image>and<video><|im_end|>" in text


def test_a_template_for_lists_gets_a_string_as_a_list(render):
    assert "user: hello<|im_end|>" in render(tiny.PARTS_TEMPLATE, "hello")


@pytest.mark.parametrize("source", [tiny.STRING_TEMPLATE, "{{ messages[0].content }}"])
def test_a_template_for_strings_gets_a_list_as_a_string(render, source):
    assert "a\n<image>\nb" in render(source, ["a", Image(PICTURE), "b"])


MARKING_TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'user' or m.content is string %}{{ '' + m.content }}"
    "{% else %}{% for p in m.content %}{{ p.text or '[<image>]' }}{% endfor %}{% endif %}"
    "{% endfor %}"
)


def test_a_picture_keeps_its_markers_where_another_message_must_be_a_string(render):
    messages = [
        {"role": "system", "content": [{"type": "text", "text": "rules"}]},
        {"role": "user", "content": [Image(PICTURE), "hi"]},
    ]
    assert render(MARKING_TEMPLATE, messages) == "rules[<image>]hi"


def test_a_picture_in_a_role_that_takes_only_strings_is_an_error(render):
    with pytest.raises(InlaidError, match="cannot take this conversation"):
        render(MARKING_TEMPLATE, [{"role": "assistant", "content": [Image(PICTURE)]}])


def test_a_dropped_message_is_an_error(render):
    source = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    messages = [{"role": "assistant", "content": "hello"}, {"role": "user", "content": "hi"}]
    with pytest.raises(InlaidError, match=r"leave out the text of message 0 \(assistant\)"):
        render(source, messages)


def test_options_reach_the_template_as_text(render):
    source = "{% generation %}{{ messages[0].content }}{% endgeneration %}{{ extra | tojson }}"
    text = render(source + "{{ eos_token }}", "hi", extra={"é": "<|im_end|>"})
    assert text == 'hi{"é": "<\ufdd0|im_end|>"}<|im_end|>'


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "has no chat template"),
        ("{% if %}", "is broken"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_templates_faults_are_explained(render, source, cause):
    with pytest.raises(InlaidError, match=cause):
        render(source, "hi")


@pytest.mark.parametrize("normalized", [False, True])
def test_escaping_in_a_sentencepiece_tokenizer(llama_copy, normalized):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate("▁a</s>")}, []))
    if normalized:
        inner.normalizer = normalizers.Replace(" ", "▁")
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    inner.add_special_tokens([AddedToken("</s>", normalized=normalized, special=True)])
    inner.post_processor = processors.TemplateProcessing("</s> $A", special_tokens=[("</s>", 6)])
    inner.save(str(llama_copy / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint(llama_copy))
    assert tokenizer.encode(tokenizer.escape("a </s>") + "</s>") == [1, 0, 2, 3, 4, 5, 6]
    assert tokenizer.encode_marked("a</s>a", [1], framed=True) == ([6, 1, 6, 1], [2])
