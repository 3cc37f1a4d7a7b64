"""What is wrong is caught, at the stage where it begins."""

import math
import sys
import weakref
from dataclasses import replace

import pytest

from inlaid.config.recording import RecordingConfig
from inlaid.models import model_types
from inlaid.models.inkling.sound import Dmel
from inlaid.models.pixels import Normalization
from inlaid.prompt import ChatTemplate, Tokenizer
from inlaid.verify import families, reference
from tests import tiny
from tests.families import ernie
from tests.verify.test_agreement import rewrite_tensors


def spoil(monkeypatch, owner, name, change):
    true = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: change(true(*args, **keywords)))


def misread(monkeypatch, checkpoint, family, pattern, factor):
    """Inlaid alone gets some tensors wrong, by reading a changed copy."""
    folder = checkpoint(family)
    changed = folder.rename(folder.with_name("changed"))
    rewrite_tensors(
        changed, lambda all: {n: x * factor if pattern in n else x for n, x in all.items()}
    )
    load = RecordingConfig.load

    def load_changed(engine_config, share=None):
        engine_config.checkpoint = type(engine_config.checkpoint)(changed)
        return load(engine_config, share)

    monkeypatch.setattr(RecordingConfig, "load", load_changed)
    return checkpoint(family)


def assert_begins_at(result, *stage):
    assert (result.status, result.failed[0]) == (1, stage)
    assert "disagree" in result.err


def test_a_fault_in_the_template(verify, checkpoint, monkeypatch):
    spoil(monkeypatch, ChatTemplate, "render", str.rstrip)
    assert_begins_at(verify(checkpoint("llama")), "text", "tokens")


def test_a_fault_in_the_tokenizer(verify, checkpoint, monkeypatch):
    spoil(monkeypatch, Tokenizer, "escape", lambda text: text.replace("é", "e"))
    result = verify(checkpoint("llama"), as_json=False)
    assert result.status == 1
    assert result.out.startswith("FAIL tokens")


@pytest.mark.parametrize("family", ["aria", "ernie", "qwen3_vl", "smolvlm"])
def test_pixels_that_are_one_step_off(verify, checkpoint, monkeypatch, family):
    spoil(
        monkeypatch, Normalization, "read", lambda n: replace(n, mean=tuple(m + 1 for m in n.mean))
    )
    result = verify(checkpoint(family))
    assert_begins_at(result, "image", "pixels")
    assert not any(stage["agrees"] for stage in result.stages if stage["stage"] == "pixels")


def test_a_fault_in_the_audio_features(verify, checkpoint, monkeypatch):
    spoil(monkeypatch, Dmel, "blocks", lambda blocks: (block[:, ::-1].copy() for block in blocks))
    assert_begins_at(verify(checkpoint("inkling")), "audio", "features")


def test_features_of_another_shape(verify, checkpoint, monkeypatch):
    spoil(monkeypatch, Dmel, "blocks", lambda blocks: (block[1:] for block in blocks))
    result = verify(checkpoint("inkling"))
    assert_begins_at(result, "audio", "tokens")
    assert [stage["gap"] for stage in result.stages[-3:-1]] == [None, None]


@pytest.mark.parametrize(
    ("family", "pattern", "factor", "precision"),
    [
        ("smolvlm", "connector", 1.01, "fp32"),
        ("smolvlm", "connector", 1.3, "auto"),
        ("qwen3_vl", "deepstack_merger_list.1.linear_fc2", 1.01, "fp32"),
    ],
)
def test_a_fault_in_the_encoder(
    verify, checkpoint, monkeypatch, family, pattern, factor, precision
):
    folder = misread(monkeypatch, checkpoint, family, pattern, factor)
    assert_begins_at(verify(folder, precision=precision), "image", "encoder")


@pytest.mark.parametrize(("factor", "precision"), [(1.01, "fp32"), (1.5, "auto")])
def test_a_fault_in_the_decoder(verify, checkpoint, monkeypatch, factor, precision):
    folder = misread(monkeypatch, checkpoint, "llama", "down_proj", factor)
    result = verify(folder, precision=precision)
    assert (result.status, result.failed) == (1, [("text", "logits")])


def test_nan_is_a_disagreement(verify, checkpoint, monkeypatch):
    spoil(monkeypatch, reference.Reference, "run", lambda both: (both[0], both[1] * math.nan))
    result = verify(checkpoint("llama"), precision="auto")
    assert_begins_at(result, "text", "logits")


def test_inlaids_weights_are_gone_before_the_reference_loads(verify, checkpoint, monkeypatch):
    loaded, alive = [], []

    def watch(model):
        loaded.extend(map(weakref.ref, [model.decoder, model.encoders["image"].encoder]))
        return model

    spoil(monkeypatch, RecordingConfig, "load", watch)
    load = reference._load
    monkeypatch.setattr(reference, "_load", lambda a: alive.extend(r() for r in loaded) or load(a))
    assert (verify(checkpoint("smolvlm")).status, alive) == (0, [None, None])


def assert_refused(result, cause):
    assert (result.status, result.out) == (2, "")
    assert cause in result.err.splitlines()[-1]


def test_without_transformers_one_line_names_the_extra(verify, checkpoint, monkeypatch):
    folder = checkpoint("llama")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert_refused(result := verify(folder), "pip install torch torchvision")
    assert result.err.count("\n") == 1


def test_a_family_without_an_adapter(verify, checkpoint, monkeypatch):
    assert set(families.ADAPTERS) <= set(model_types())
    monkeypatch.delitem(families.ADAPTERS, "llama")
    assert_refused(verify(checkpoint("llama")), "'llama', which verify cannot compare")


def test_a_variant_that_transformers_lacks(verify, checkpoint):
    ernie.publish(folder := checkpoint("ernie"), use_temporal_conv=False)
    assert_refused(verify(folder), "no temporal stage")


def test_too_little_memory_for_the_reference(verify, checkpoint, monkeypatch):
    monkeypatch.setattr(reference, "available_memory", lambda: 1000)
    assert_refused(verify(checkpoint("llama")), "transformers needs")


def test_bad_files(verify, checkpoint, tmp_path):
    folder = checkpoint("llama")
    tiny.picture(9, 9).save(tmp_path / "photo.png")
    assert_refused(verify(folder, tmp_path / "photo.png"), "takes no image")
    assert_refused(verify(folder, tmp_path / "absent.png"), "absent.png")
