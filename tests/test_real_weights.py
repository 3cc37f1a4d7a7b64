"""Published checkpoints, beside transformers in fp32."""

import socket
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image as Pillow

from inlaid import Engine, Image
from inlaid.models.defaults import CHAT_MODEL
from tests.compare import largest_gap, mean_kl, reference_table, table

pytestmark = pytest.mark.real_weights

RECEIPT = Path(__file__).parents[1] / "examples/receipt.jpg"
TEXT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OBSERVED = {"max_tokens": 48, "top_logprobs": 10**6}
QUESTIONS = [
    "Describe this in detail.",
    "Describe this.",
    "What is this? Answer in detail.",
    "List the items.",
    "Describe this picture in detail.",
    "Read the text.",
]


def answers_about_the_receipt(name, precision, questions):
    """Our log-probabilities and the reference's, with the answers end to end."""
    options = {"size": {"longest_edge": 1024}}
    with Engine(name, precision=precision, processor_options=options) as engine:
        replies = [engine.chat([Image(RECEIPT), question], **OBSERVED) for question in questions]

    processor = transformers.AutoProcessor.from_pretrained(name)
    # The default resizes with torchvision, which rounds some pixels otherwise than Pillow.
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    tower, seen = model.model.vision_model.forward, []
    # The picture is the same each time, and its encoding is most of the work.
    model.model.vision_model.forward = lambda **given: seen[0] if seen else tower(**given)
    model.model.vision_model.register_forward_hook(lambda *call: seen.append(call[-1]))
    expected = []
    for question, reply in zip(questions, replies, strict=True):
        content = [{"type": "image"}, {"type": "text", "text": question}]
        text = processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        inputs = processor(text=text, images=[Pillow.open(RECEIPT)], return_tensors="pt", **options)
        assert reply.prompt_tokens == inputs["input_ids"].shape[1]
        expected.append(reference_table(model, reply, **inputs))
    return torch.cat(list(map(table, replies))), torch.cat(expected)


def test_a_picture_at_the_default_precision():
    """One answer's divergence moves severalfold with the last bit of rounding, so take several."""
    assert mean_kl(*answers_about_the_receipt(CHAT_MODEL, "auto", QUESTIONS)) < 0.01


def test_a_picture_at_fp32():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    assert largest_gap(*answers_about_the_receipt(name, "fp32", QUESTIONS[:1])) < 0.002


def test_a_text_model_at_fp32():
    messages = [{"role": "user", "content": "Name 3 rivers, in  25 words.\n\n1."}]
    with Engine(TEXT_MODEL, precision="fp32") as engine:
        reply = engine.chat(messages, **OBSERVED)
    # This class reads tokenizer.json as published; AutoTokenizer drops its rule for digits.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(TEXT_MODEL)
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(TEXT_MODEL, dtype=torch.float32)
    assert largest_gap(table(reply), reference_table(model, reply, **inputs)) < 0.002


def test_a_cached_model_needs_no_network(monkeypatch):
    import huggingface_hub

    Engine(TEXT_MODEL).close()
    huggingface_hub.close_session()
    attempts = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: attempts.append(address))
    Engine(TEXT_MODEL).close()
    assert not attempts
