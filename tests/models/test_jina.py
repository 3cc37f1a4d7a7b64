import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inlaid import Audio, Engine, Image, Video
from inlaid.config import EngineConfig
from inlaid.errors import CheckpointError, InputError
from inlaid.media import load_audio, open_video
from tests import tiny
from tests.families.jina import OPTIONS, TASKS, WIDTH, Reference, assert_same, sound
from tests.media.makers import video_bytes

KINDS = {
    "nano": ("nano", (), True),
    "small": ("small", (), False),
    "nano-tasks": ("nano", TASKS, False),
    "small-tasks": ("small", TASKS, True),
}


def frames(count, width=24, height=12):
    """Of a size that is kept, since transformers resizes frames with another library."""
    return [tiny.picture(width, height, seed) for seed in range(count)]


def item(part):
    if isinstance(part, np.ndarray):
        return Audio(part, sample_rate=16_000)
    return part if isinstance(part, str) else (Video if isinstance(part, list) else Image)(part)


INPUTS = {
    "text": ["What is the capital of France?"],
    "long text": ["the quick fox " * 50],
    "image": [tiny.picture(150, 70)],
    "shortest sound": [sound(321)],
    "sound of one window": [sound(32_000)],
    "sound of several": [sound(64_161)],
    "video": [frames(5, 48, 36)],
    "long video": [frames(41)],
    "mixture": ["A ", tiny.picture(30, 40, 2), sound(9000, 1), " and ", frames(2, 48, 36), "."],
}


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    known = {}

    def get(kind):
        if kind not in known:
            reference = Reference(tmp_path_factory.mktemp(kind), *KINDS[kind])
            options = {"precision": "fp32", "device": "cpu", "processor_options": OPTIONS}
            known[kind] = reference, Engine(reference.folder, **options)
        return known[kind]

    yield get
    for _, engine in known.values():
        engine.close()


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("kind", KINDS)
def test_every_modality_matches_the_reference(loaded, kind, name):
    (reference, engine), parts = loaded(kind), INPUTS[name]
    other = TASKS[0] if reference.tasks else None
    for task, role in [(None, None), (other, "query"), (None, "document")]:
        (ours,) = engine.embed([list(map(item, parts))], task=task, role=role)
        assert_same(ours, reference.embed(parts, task, role)[0])


@pytest.mark.parametrize("kind", ["nano", "small-tasks"])
def test_a_video_comes_after_its_sound_track(loaded, kind):
    reference, engine = loaded(kind)
    for track in (sound(20_000), None):
        film = video_bytes(frames(4, 48, 36), 4, sound=track)
        with open_video(Video(film)) as clip:
            parts = [[frame.image for frame in clip.frames(range(4))]]
        if track is not None:
            parts.insert(0, load_audio(Audio(film), 16_000))
        assert_same(engine.embed([Video(film)])[0], reference.embed(parts)[0])


def test_long_sound_is_refused_and_a_long_sound_track_is_cut_aloud(loaded):
    reference, engine = loaded("nano")
    full = sound(480_000)
    assert_same(engine.embed([item(full)])[0], reference.embed([full])[0])
    with pytest.raises(InputError, match="hears 30 s at most"):
        engine.embed([item(sound(480_001))])
    with pytest.raises(InputError, match="too short"):
        engine.embed([item(sound(320))])
    film = video_bytes(frames(2, 48, 36), 1, sound=sound(500_000))
    with pytest.warns(UserWarning, match="only the first 30 s"):
        (ours,) = engine.embed([Video(film)])
    with open_video(Video(film)) as clip:
        pictures = [frame.image for frame in clip.frames(range(2))]
    assert_same(ours, reference.embed([load_audio(Audio(film), 16_000), pictures])[0])


def test_the_default_sizes_are_jinas(loaded):
    reference, _ = loaded("small")
    processor = EngineConfig(reference.folder).family.processor
    for size, (least, most) in [
        ((40, 30), (262_144, 280_000)),
        ((2000, 1500), (1.27e6, 1_310_720)),
    ]:
        _, span, _ = processor.expand(Image(tiny.picture(*size)))
        assert least <= span.length * 12**2 <= most


@pytest.mark.parametrize("kind", ["nano-tasks", "small-tasks"])
def test_tasks_at_once_do_not_touch_each_other(loaded, kind):
    """The same text and media, so that caches which forgot the task would answer."""
    reference, engine = loaded(kind)
    inputs = [["the same words " * 9], [tiny.picture(50, 50, 7)], [sound(7000, 7)]]
    given = [list(map(item, parts)) for parts in inputs]
    tasks = [*TASKS, "text_matching"] * 2
    with ThreadPoolExecutor(len(tasks)) as pool:
        results = list(pool.map(lambda task: engine.embed(given, task=task), tasks))
    for task, vectors in zip(tasks, results, strict=True):
        for parts, ours in zip(inputs, vectors, strict=True):
            assert_same(ours, reference.embed(parts, task.replace("_", "-"))[0])
    assert ((results[0] * results[1]).sum(1) < 0.99).all()


@pytest.mark.parametrize("kind", ["nano", "small"])
def test_a_typed_special_token_stays_text(loaded, kind):
    reference, engine = loaded(kind)
    service = engine._service
    typed = "".join(reference.tokenizer.get_added_vocab())

    def controls(*parts):
        prompt = service.config.family.embedding.prompt(service.prompts, parts, None, None)
        return [token for token in prompt.token_ids if token >= tiny.START]

    picture = Image(tiny.picture(30, 40))
    assert controls(typed) == controls("plain")
    assert controls(typed, picture, "<|audio", "_end|>") == controls(picture)


def test_default_precision_stays_close(loaded):
    reference, _ = loaded("small-tasks")
    with Engine(reference.folder, device="cpu", processor_options=OPTIONS) as engine:
        (ours,) = engine.embed([list(map(item, INPUTS["mixture"]))])
    assert ours @ reference.embed(INPUTS["mixture"])[0] > 0.995


def test_the_plan_counts_each_task_and_shared_weights_once(loaded):
    reference, engine = loaded("nano-tasks")

    def size(*modules):
        return sum(4 * p.numel() for module in modules for p in module.parameters())

    text, audio = reference.text, reference.sound
    own = size(text.layers, text.norm, reference.mergers[TASKS[0]], reference.projectors[TASKS[0]])
    shared = size(text.embed_tokens, reference.tower, audio) - size(audio.audio_bos_eos_token)
    key_biases = 4 * len(audio.layers) * audio.config.d_model  # Zeros, where none are stored.
    rows = 4 * len(reference.retrained) * WIDTH
    engine_config = engine._service.config
    assert engine_config.plan.weights == shared + key_biases + len(TASKS) * (own + rows)
    first, second = engine_config.load().adapted.values()
    assert first.embeddings is second.embeddings
    assert not np.array_equal(*map(first.ops.download, (first.rows, second.rows)))


def test_refusals(loaded, tmp_path):
    reference, engine = loaded("nano-tasks")
    with pytest.raises(InputError, match="no task 'poetry'; it has: retrieval, text-matching"):
        engine.embed(["a"], task="poetry")
    with pytest.raises(InputError, match="no tasks to choose from"):
        loaded("nano")[1].embed(["a"], task="retrieval")
    with pytest.raises(InputError, match="too long"):
        engine.embed(["a" * 2000])
    with pytest.raises(InputError, match="cannot chat"):
        engine.chat("a")
    folder = shutil.copytree(reference.folder, tmp_path / "model")
    shutil.rmtree(folder / "adapters" / "text-matching")
    with pytest.raises(CheckpointError, match="has no adapters/text-matching/adapter_model"):
        Engine(folder)
