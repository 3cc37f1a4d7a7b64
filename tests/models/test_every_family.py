"""What holds for any folder that transformers saved."""

import shutil
from importlib import import_module

import numpy as np
import pytest
import torch

from inlaid import Engine
from inlaid.prompt import Tools
from inlaid.tasks.chat import prepare_chat
from tests import families, tiny
from tests.compare import OBSERVED, mean_kl, table


@pytest.mark.parametrize("name", families.NAMES)
def test_names_in_memory_and_any_tokenizer_give_the_same_model(tmp_path, name):
    family, usual, other = import_module(f"tests.families.{name}"), tmp_path / "a", tmp_path / "b"
    model, media = family.write(usual), family.media()
    with Engine(usual, device="cpu") as engine:
        job = prepare_chat(engine._service, [*media, "Well?"], Tools(), None, {})
        expected = engine.generate(job.prompt.token_ids, media, **OBSERVED)

    model.save_pretrained(other, save_original_format=False)
    tiny.tokenizer(special=[]).save_pretrained(other)
    for path in usual.glob("*processor_config.json"):
        shutil.copy(path, other)
    with Engine(other, device="cpu") as engine:
        assert (
            engine.generate(job.prompt.token_ids, media, **OBSERVED).logprobs == expected.logprobs
        )


# The small Gemmas also look each token up in a second table, which rows cannot stand for.
@pytest.mark.parametrize("name", [name for name in families.NAMES if name != "gemma4"])
def test_rows_stand_for_their_tokens(tmp_path, name):
    import_module(f"tests.families.{name}").write(tmp_path)
    prompt = tiny.token_ids(40)
    with Engine(tmp_path, device="cpu") as engine:
        model = engine._core._runner._model
        rows = model.ops.download(model.decoder.embed(model.ops.upload(np.array(prompt))))
        plain, given = engine.generate(prompt, **OBSERVED), engine.generate(embeds=rows, **OBSERVED)
    assert (given.logprobs, given.cached_tokens) == (plain.logprobs, 0)


@pytest.mark.parametrize("name", families.NAMES)
def test_int4_is_smaller_and_still_the_same_model(tmp_path, name):
    import_module(f"tests.families.{name}").write(tmp_path)

    def first_steps(precision):
        with Engine(tmp_path, precision=precision, device="cpu") as engine:
            prompts = [tiny.token_ids(20, seed) for seed in range(8)]
            replies = [engine.generate(p, **OBSERVED | {"max_tokens": 1}) for p in prompts]
            return torch.cat(list(map(table, replies))), engine._service.config.plan.weights

    (exact, _), (eight, large), (four, small) = map(first_steps, ("fp32", "auto", "int4"))
    assert small < large
    assert mean_kl(eight, exact) < mean_kl(four, exact) < 0.1 * mean_kl(exact.roll(1, 0), exact)
