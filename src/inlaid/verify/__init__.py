"""Compares Inlaid with transformers on a checkpoint. Only one is in memory at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from inlaid.config.recording import RecordingConfig
from inlaid.errors import CheckpointError, InlaidError, InputError, one_line
from inlaid.media import Media
from inlaid.verify import stages
from inlaid.verify.cases import Case, made_up
from inlaid.verify.families import adapter_of
from inlaid.verify.observation import observe

REMEDY = "run `pip install torch torchvision transformers num2words scipy`"


def compare(
    model: str,
    files: Sequence[tuple[str, Media]],
    engine_options: Mapping[str, Any],
    media_options: Mapping[str, Any],
    announce: Callable[[str], None],
) -> Iterator[stages.StageResult]:
    """Yields each stage's result for each file. Without files, it makes up an input of each
    modality, with `media_options`."""
    if not find_spec("transformers"):
        raise InlaidError(f"verify needs transformers; {REMEDY}")
    if engine_options.get("lora"):
        raise InputError("verify checks a checkpoint as it is; leave out --lora")
    config = RecordingConfig(model, **engine_options)
    config.require_fit()
    with _using_transformers(f"read model {model!r}"):
        from inlaid.verify.reference import Reference, require_room

        adapter = adapter_of(config.checkpoint)
        require_room(config.checkpoint)
    cases = [Case(name, item) for name, item in files]
    cases = cases or made_up(config.family.processor.placeholders, media_options)

    parts = ", ".join(f"{part} in {name}" for part, name in config.precisions.items())
    announce(f"Running Inlaid: {parts}.")
    observations = observe(config, cases, avoided=adapter.placeholder_ids)
    announce("Running transformers in fp32.")
    with _using_transformers(f"load model {model!r}"):
        reference = Reference(adapter, config.threads)

    for case, ours in zip(cases, observations, strict=True):
        with _using_transformers(f"run {case.name!r}"):
            inputs = adapter.inputs(case)
            yield stages.tokens(case, ours.prompt.token_ids, adapter.token_ids(inputs))
            if case.item:
                values = adapter.values(case.item.modality, ours.prompt.spans, inputs)
                yield (prepared := stages.media(case, *values))
                if case.item.modality == "audio" and prepared.agrees:
                    # transformers gets our features, or a rounding would count in later stages too.
                    values[1].copy_(values[0])
            rows, logprobs = reference.run(inputs, ours.answer)
        if case.item:
            yield stages.encoder(case, ours.rows, rows, config.precisions["encoder"])
        yield stages.logits(case, ours.logprobs, logprobs, engine_options["precision"] == "fp32")


@contextmanager
def _using_transformers(task: str) -> Iterator[None]:
    """Silences transformers' logs, and reports its exceptions as its own failure at `task`."""
    try:
        from inlaid.verify.reference import quiet

        with quiet():
            yield
    except InlaidError:
        raise
    except ImportError as error:
        raise InlaidError(f"verify lacks a package ({one_line(error)}); {REMEDY}") from error
    except Exception as error:  # transformers raises errors of every kind.
        raise CheckpointError(f"transformers cannot {task}: {one_line(error)}") from error
