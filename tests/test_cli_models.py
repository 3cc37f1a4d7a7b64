"""`inlaid models` and `inlaid pull`, and the flags in errors."""

import json
import shutil

import pytest
from huggingface_hub import constants

from inlaid.cli.commands import run
from inlaid.cli.wording import with_flags
from inlaid.config import EngineConfig
from inlaid.models import defaults
from inlaid.models.catalogue import RECOMMENDED


def cache(folder, name, checkpoint):
    repository = folder / f"models--{name.replace('/', '--')}"
    snapshot = shutil.copytree(checkpoint, repository / "snapshots" / ("a" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    return snapshot


def test_models_lists_the_cache_beside_the_recommended(tmp_path, monkeypatch, capfd, smolvlm):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    whole = cache(tmp_path, "owner/whole", smolvlm.folder)
    (cache(tmp_path, "owner/begun", smolvlm.folder) / "model.safetensors").unlink()

    def listed():
        capfd.readouterr()
        assert run(["models", "--json"]) == 0
        listing = json.loads(capfd.readouterr().out)
        assert listing["unusable"] == ["owner/begun"]
        return {entry["model"]: entry for entry in listing["models"]}

    entries = listed()
    assert list(entries) == [*RECOMMENDED, "owner/whole"]
    own, default = entries["owner/whole"], entries[defaults.CHAT_MODEL]
    assert own["size"] == sum(path.stat().st_size for path in whole.iterdir())
    assert (own["abilities"], own["input"]) == (["chat", "generate"], ["text", "image", "video"])
    assert (own["cached"], own["fits"], own["has_run"]) == (True, True, False)
    assert (default["cached"], default["fits"], default["has_run"]) == (False, True, True)

    for module in "scheduling.memory", "config.inventory":
        monkeypatch.setattr(f"inlaid.{module}.available_memory", lambda mapped=0: own["memory"])
    assert not any(entry["fits"] for entry in listed().values())
    assert run(["models"]) == 0
    out, err = capfd.readouterr()
    assert len(out.splitlines()) == 1 + len(entries)
    assert "inlaid verify" in err


def test_pull_goes_on_past_a_model_that_cannot_be_had(capfd, llama):
    assert run(["pull", "no such model", str(llama.folder)]) == 1
    out, err = capfd.readouterr()
    assert out.startswith(f"{llama.folder}\t")
    assert "skipped cannot get model 'no such model'" in err


@pytest.mark.real_weights
@pytest.mark.parametrize(
    "name", [defaults.CHAT_MODEL, defaults.TRANSCRIBE_MODEL, defaults.TEXT_MODEL]
)
def test_the_catalogue_describes_the_published_models(name):
    config, listing = EngineConfig(name, device="cpu"), RECOMMENDED[name]
    assert (config.abilities, config.inputs) == ([*listing.abilities], [*listing.inputs])
    assert config.checkpoint.fetch_all() >> 20 == listing.download


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-tokens=0"], "inlaid: --max-tokens must be"),
        (["--temperature=-1"], "inlaid: --temperature must be"),
        (["--min-tokens=9", "--max-tokens=2"], "--min-tokens is more than --max-tokens"),
        (["--memory=1kB"], "; raise --memory, or use a smaller model or precision"),
        (["photo.jpg", "--detail=x"], "photo.jpg: --detail cannot be 'x'"),
    ],
)
def test_an_error_names_the_flag(inlaid, flags, message):
    status, _, err = inlaid("ask", "hi", *flags)
    assert status == 2
    assert message in err


def test_the_users_own_words_are_not_taken_for_flags():
    message = "a/top_k/top_k.png: the file's top_k cannot be 'top_k', nor may its seed be top_p"
    expected = message.replace("'s top_k", "'s --top-k")
    assert with_flags(message, {"--top-k", "--seed"}) == expected
