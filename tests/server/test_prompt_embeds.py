import base64
import io
import zipfile
from fractions import Fraction

import numpy as np
import openai
import pytest
import torch

from inlaid import Engine

ROWS = torch.randn(40, 72, generator=torch.Generator().manual_seed(0)).bfloat16().float()
SAMPLING = {"max_tokens": 6, "ignore_eos": True}


def saved(value, save=torch.save, **options):
    file = io.BytesIO()
    save(value, file, **options)
    return base64.b64encode(file.getvalue()).decode()


def as_npy(array, file):
    np.save(file, array)


def compressed(tensor, file):
    with (
        zipfile.ZipFile(io.BytesIO(base64.b64decode(saved(tensor)))) as plain,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name in plain.namelist():
            archive.writestr(name, plain.read(name))


def complete(client, model, embeds, prompt=None, **fields):
    extra = SAMPLING | {"prompt_embeds": embeds}
    return client.completions.create(model=str(model), prompt=prompt, extra_body=extra, **fields)


@pytest.mark.parametrize("name", ["smolvlm", "ming"])
def test_rows_in_any_form_get_the_engines_answer(client, request, name):
    folder = request.getfixturevalue(name).folder
    with Engine(folder, device="cpu") as engine:
        reply = engine.generate(embeds=ROWS, top_logprobs=0, **SAMPLING)
    expected = [step[i] for step, i in zip(reply.logprobs, reply.token_ids, strict=True)]
    forms = [
        saved(ROWS),
        saved(ROWS.bfloat16()[None]),
        saved(torch.nn.Parameter(ROWS.T.contiguous().T)),
        saved(np.asfortranarray(ROWS.numpy(), ">f8"), as_npy),
    ]
    choices = complete(client, folder, forms, logprobs=0).choices
    assert [choice.logprobs.token_logprobs for choice in choices] == [expected] * len(forms)

    *chunks, last = complete(
        client, folder, forms[0], "", stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == reply.text
    assert (last.usage.prompt_tokens, last.usage.prompt_tokens_details.cached_tokens) == (40, 32)


@pytest.mark.parametrize(
    ("embeds", "cause"),
    [
        (saved(ROWS[:, :71]), r"expected \[n, 72\]"),
        (saved(ROWS[:0]), "empty"),
        (saved(ROWS * torch.nan), "NaN"),
        (saved(ROWS.double() * 1e300), "infinite"),
        (saved(ROWS.long()), "other than a dense floating-point"),
        (saved(ROWS.to_sparse()), "other than a dense floating-point"),
        (saved(Fraction(1, 2)), "other than a dense floating-point"),
        (saved([1.0]), "no tensor"),
        (saved(ROWS[0].clone().expand(10**9, -1)), "stride of 0"),
        (saved(ROWS, compressed), "compressed"),
        (saved(ROWS, _use_new_zipfile_serialization=False), "another format"),
        (saved(np.array([Fraction(1, 2)]), as_npy), "no floating-point"),
        (saved(ROWS.numpy(), as_npy)[:400], "damaged"),
        ("é!", "not base64"),
        ([], "prompt is required"),
    ],
    ids=lambda value: value if 0 < len(value) < 40 else "",
)
def test_bad_rows(client, model, embeds, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        complete(client, model, embeds)


@pytest.mark.parametrize("fields", [{"prompt": "Hi"}, {"echo": True}])
def test_rows_are_the_whole_prompt(client, model, fields):
    with pytest.raises(openai.BadRequestError, match="whole prompt"):
        complete(client, model, saved(ROWS), **fields)
