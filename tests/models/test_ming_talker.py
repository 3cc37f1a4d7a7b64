"""The talker as a decoder, its prompt, and its checkpoint."""

import shutil
from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from inlaid import Engine, InlaidError
from inlaid.config import EngineConfig
from inlaid.models.family import SpeechParams
from inlaid.tasks.chat import prepare_completion
from inlaid.tasks.generation import Request
from tests import tiny
from tests.compare import OBSERVED, largest_gap, mean_kl, table
from tests.driving import is_idle, run_together
from tests.families.ming import FIRST_SPEECH_ID, IDS, THINKER, VOICE_CODES, files

SAMPLING = OBSERVED | {"max_tokens": 40, "temperature": 1.0, "seed": 5, "min_tokens": 40}
PROMPTS = [files.normal(f"rows {n}", n, 72) for n in (70, 5, 300)]


@pytest.fixture(scope="module")
def engine(ming):
    with Engine(ming.folder, precision="fp32", device="cpu") as engine:
        yield engine


@pytest.fixture
def copy(ming, tmp_path):
    return shutil.copytree(ming.folder / "talker", tmp_path / "alone")


def composed(engine, text, **options):
    """The rows of each piece."""
    pieces = engine._core.speaker(SpeechParams(text, **options), engine._service.prompts)
    spans = [begin().prompt.spans for begin in pieces]
    return [torch.from_numpy(np.concatenate([s.payload for s in own])) for own in spans]


def reference_prompt(ming, text_ids, states=None):
    voice = files.voice_entries(VOICE_CODES)
    codes, speech_ids = voice["prompt_speech_token"][0].tolist(), []
    while codes:
        code = codes.pop(0)
        if code % 2 == 0 and codes[:1] == [code + 1]:
            code = files.TINY.codes + codes.pop(0) // 2
        speech_ids.append(FIRST_SPEECH_ID + code)
    transcript = tiny.tokenizer().encode(voice["prompt_text"])
    states = torch.empty(0, THINKER) if states is None else states
    return ming.reference.prompt(transcript + text_ids, speech_ids, voice["vp_emb"], states)


def test_log_probabilities_are_those_of_qwen2_stepped_by_hand(ming, backend):
    rows = reference_prompt(ming, tiny.token_ids(12))
    with Engine(ming.folder, precision="fp32", device="cpu") as engine:
        reply = engine.generate(embeds=rows, **SAMPLING)
    assert len(set(reply.token_ids)) > 20
    assert largest_gap(table(reply), ming.reference.table(rows, reply.token_ids)) < 2e-4


def test_ids_that_are_given_get_the_pad_as_generated_ones_do(ming, engine):
    prompt = tiny.token_ids(40)
    for cached in (0, 64):
        reply = engine.generate(prompt, **SAMPLING)
        rows = ming.reference.embed(prompt) + ming.reference.embed(["<text_pad>"])
        assert largest_gap(table(reply), ming.reference.table(rows, reply.token_ids)) < 2e-4
        assert reply.cached_tokens == cached
        prompt = prompt + reply.token_ids


def test_text_gets_the_pad_too(ming, engine):
    reply = engine.generate("Hello", **SAMPLING | {"max_tokens": 2, "min_tokens": 2})
    rows = ming.reference.embed(tiny.tokenizer().encode("Hello"))
    expected = ming.reference.table(rows + ming.reference.embed(["<text_pad>"]), reply.token_ids)
    assert largest_gap(table(reply), expected) < 2e-4


def test_batched_cached_and_preempted_it_answers_as_it_does_alone(ming):
    def together(engine):
        jobs = [prepare_completion(engine._service, None, (), rows, SAMPLING) for rows in PROMPTS]
        return run_together(engine, [Request(job) for job in jobs])

    with Engine(ming.folder, device="cpu") as engine:
        alone = [engine.generate(embeds=rows, **SAMPLING) for rows in PROMPTS]
        assert engine._core._runner._executor._recordings
    assert mean_kl(table(alone[0]), ming.reference.table(PROMPTS[0], alone[0].token_ids)) < 1e-3

    with Engine(ming.folder, device="cpu") as engine:
        scheduler = engine._core.scheduler
        scheduler.step_tokens, advance = 45, scheduler.advance
        batched, order = together(engine)

        def advance_and_preempt(chunk):
            advance(chunk)
            if chunk.end == len(chunk.sequence.prompt.token_ids) + 20 and not chunk[0].preempted:
                engine._core._inbox.put(lambda: scheduler.preempt(chunk.sequence))

        scheduler.advance = advance_and_preempt
        again, _ = together(engine)
        assert is_idle(engine)
    assert set(order[55:65]) == {0, 1, 2}
    assert ([r.cached_tokens for r in again], scheduler.preemptions) == ([64, 0, 288], 3)
    for replies in batched, again:
        assert [reply.logprobs for reply in replies] == [reply.logprobs for reply in alone]


@pytest.mark.parametrize("states", [None, files.normal("thinker", 5, THINKER)], ids=["tts", "omni"])
def test_the_prompt_is_the_sum_of_two_tracks(ming, engine, states):
    [rows] = composed(engine, "Hello there.", thinker_states=states)
    expected = reference_prompt(ming, tiny.tokenizer().encode("Hello there."), states)
    torch.testing.assert_close(rows, expected)


@pytest.mark.parametrize("text", ["<text_eos>", "<|im_end|>"])
def test_markers_in_the_text_stay_text(ming, engine, text):
    [rows] = composed(engine, text)
    letters = tiny.tokenizer().convert_tokens_to_ids(list(text))
    torch.testing.assert_close(rows, reference_prompt(ming, letters))


def test_text_that_outgrows_the_speech_track_is_split(engine):
    pieces = composed(engine, "word " * 20)
    assert len(pieces) > 1
    assert {len(rows) for rows in pieces} == {len(composed(engine, "a")[0])}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (np.zeros((3, 71)), r"expected \[n, 72\]"),
        (np.zeros((0, 72)), "empty"),
        (np.full((3, 72), np.nan), "NaN"),
    ],
)
def test_bad_rows(engine, rows, cause):
    with pytest.raises(InlaidError, match=cause):
        engine.generate(embeds=rows)


def test_the_whole_models_names_and_a_config_that_passes_for_qwen2(engine, copy):
    tensors = {f"talker.{name}": x for name, x in load_file(copy / "model.safetensors").items()}
    save_file(tensors | {"thinker.norm.weight": torch.ones(3)}, copy / "model.safetensors")
    tiny.write_json(copy / "config.json", architectures=["Qwen2ForCausalLM"], text_pad_id=None)
    with Engine(copy, precision="fp32", device="cpu") as other:
        assert other.speak("Hi", seed=1).codes == engine.speak("Hi", seed=1).codes


@pytest.mark.parametrize("absent", ["model.lm_head.weight", "model.model.embed_tokens.weight"])
def test_a_tied_table_may_be_stored_under_either_name(ming, copy, absent):
    tensors, reference = load_file(copy / "model.safetensors"), deepcopy(ming.reference)
    tensors["model.lm_head.weight"] = tensors["model.model.embed_tokens.weight"]
    reference.load_state_dict(tensors)
    del tensors[absent]
    save_file(tensors, copy / "model.safetensors")
    tiny.write_json(copy / "config.json", tie_word_embeddings=True)
    with Engine(copy, precision="fp32", device="cpu") as engine:
        reply = engine.generate(embeds=PROMPTS[1], **OBSERVED)
    assert largest_gap(table(reply), reference.table(PROMPTS[1], reply.token_ids)) < 2e-4


def test_without_its_vocoder_it_still_generates(copy):
    (copy / "hift_v2.pt").unlink()
    with Engine(copy, device="cpu") as engine:
        reply = engine.generate(embeds=PROMPTS[1], logit_bias={IDS["<audio_eos>"]: 100})
        assert (reply.token_ids, reply.finish_reason) == ([IDS["<audio_eos>"]], "stop")
        with pytest.raises(InlaidError, match=r"cannot speak, since it lacks hift_v2\.pt"):
            engine.speak("Hi")


def test_the_vocoder_is_in_the_memory_plan(ming, engine, copy):
    (copy / "hift_v2.pt").unlink()
    whole, mute = (EngineConfig(f, "fp32", "cpu").plan for f in (ming.folder, copy))
    stored = sum(x.nbytes for x in (files.flow_tensors() | files.hift_tensors()).values())
    assert whole.weights - mute.weights == pytest.approx(stored, rel=0.2)
    assert whole.working - mute.working == engine._core.speaker.vocoder.working_bytes() > 0


def test_other_versions_are_refused(copy):
    (copy / "audio_detokenizer_stream.yaml").rename(copy / "audio_detokenizer.yaml")
    (copy / "flow_stream.pt").rename(copy / "flow.pt")
    with pytest.raises(InlaidError, match=r"talker of Ming-Lite-Omni 1\.0"):
        Engine(copy)
    tiny.write_json(copy / "config.json", architectures=["BailingTalker2"])
    with pytest.raises(InlaidError, match="a BailingTalker2, which is not supported"):
        Engine(copy)


def test_only_the_talkers_folder_is_downloaded(ming, tmp_path, monkeypatch):
    own = {f.relative_to(ming.folder).as_posix() for f in ming.folder.glob("talker/**/*.*")}
    listing = [*own, "config.json", "model.safetensors", "tokenizer.json", "talker/campplus.onnx"]
    fetched = set()

    def fetch(file):
        if file not in listing:
            return None
        fetched.add(file)
        (tmp_path / file).parent.mkdir(exist_ok=True)
        return shutil.copy(ming.folder / file, tmp_path / file)

    repository = SimpleNamespace(has=listing.__contains__, fetch=fetch, commit="0", folder=tmp_path)
    monkeypatch.setattr("inlaid.weights.checkpoint.HubRepository", lambda name: repository)
    with Engine("owner/omni", device="cpu") as engine:
        assert engine.speak("Hi").codes
    assert fetched == own
