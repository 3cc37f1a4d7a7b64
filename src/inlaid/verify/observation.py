"""Inlaid's side: each case goes through the engine as any request does, and is recorded."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from inlaid.config.recording import RecordingConfig
from inlaid.prompt import Prompt, Tools
from inlaid.results import Reply
from inlaid.tasks import generation
from inlaid.tasks.chat import prepare_chat, prepare_completion
from inlaid.tasks.generation import Job
from inlaid.tasks.service import Service
from inlaid.verify.cases import Case

STEPS = 17  # The prefill's token, and 16 steps of decoding.


@dataclass(frozen=True)
class Observation:
    prompt: Prompt
    rows: Tensor  # [placeholders, width]
    answer: list[int]
    logprobs: Tensor  # [len(answer), vocabulary]


def observe(
    config: RecordingConfig, cases: Sequence[Case], avoided: Collection[int]
) -> list[Observation]:
    """Runs each case, never sampling a token of `avoided`, and then frees the weights."""
    sampling = {
        "max_tokens": STEPS,
        "ignore_eos": True,
        "temperature": 0,
        "top_logprobs": config.choices,
        "logit_bias": {token: -100 for token in avoided if token < config.choices},
    }
    service = Service(config)
    try:
        jobs = [_job(service, case, sampling) for case in cases]
        answers = [_answer(generation.reply(service.core, job)) for job in jobs]
    finally:
        service.core.close()
    prompts = [job.prompt for job in jobs]
    del service, jobs
    gc.collect()

    return [
        Observation(prompt, torch.from_numpy(rows), *answer)
        for prompt, rows, answer in zip(prompts, config.rows_of(prompts), answers, strict=True)
    ]


def _job(service: Service, case: Case, sampling: dict[str, Any]) -> Job:
    media = [case.item] if case.item else []
    if service.template.source:
        message = [*media, case.question] if media else case.question
        return prepare_chat(service, message, Tools(), None, sampling)
    placeholders = service.prompts.processor.placeholders
    lead = "".join(placeholders[m.modality].text for m in media if m.modality in placeholders)
    return prepare_completion(service, lead + case.question, media, None, sampling)


def _answer(reply: Reply) -> tuple[list[int], Tensor]:
    table = [[step[token] for token in range(len(step))] for step in reply.logprobs or ()]
    return reply.token_ids, torch.tensor(table)
