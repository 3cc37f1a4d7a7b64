"""The vocoder, which turns a sentence's speech codes and a voice into sound."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

import torch

from inlaid.errors import CheckpointError, InputError, one_line
from inlaid.models.ming.flow import Flow
from inlaid.models.ming.hift import SAMPLE_RATE, Hift
from inlaid.models.ming.rows import Steps
from inlaid.models.ming.settings import FLOW_FILE, HIFT_FILE, read_settings
from inlaid.models.ming.voices import MAX_REFERENCE_CODES, Voice
from inlaid.ops import Ops, Precision
from inlaid.weights import Checkpoint, Manifest, Weights, load
from inlaid.weights.pickled import StateDict

T = TypeVar("T")

MAX_CODES = 1500  # 30 seconds. Attention makes the work grow with the square.


@dataclass(frozen=True)
class Vocoder:
    flow: Flow
    hift: Hift
    sample_rate = SAMPLE_RATE

    def working_bytes(self, codes: int = MAX_CODES, reference: int = MAX_REFERENCE_CODES) -> int:
        """Working memory for a sentence. The ops keep the flow's buffers, so both parts count."""
        ratio = self.flow.conformer.frames_per_code
        flow = self.flow.working_bytes(ratio * (reference + codes))
        return flow + self.hift.working_bytes(ratio * codes)

    def check_voice(self, voice: Voice) -> None:
        """Raises an `InputError` for a voice that was made for another model."""
        flow, conformer = self.flow, self.flow.conformer
        for what, found, wanted in [
            ("mel bins", voice.mel.shape[1], flow.bins),
            ("mel frames", len(voice.mel), len(voice.mel_codes) * conformer.frames_per_code),
            ("numbers for its speaker", len(voice.mel_speaker), flow.speaker.inputs),
        ]:
            if found != wanted:
                raise InputError(
                    f"voice {voice.name!r} has {found} {what}, but this model needs {wanted}"
                )
        self._check_codes(voice.mel_codes, f"voice {voice.name!r}")

    def __call__(self, codes: Sequence[int], voice: Voice, seed: int = 0) -> Steps:
        """Gives float32 samples, on the CPU. Bad input is refused here, before any work."""
        if len(codes) > MAX_CODES:
            raise InputError(
                f"a sentence has {len(codes)} speech codes, but the limit is {MAX_CODES}; split it"
            )
        self._check_codes(codes, "a sentence")
        self.check_voice(voice)
        return self._sound(codes, voice, torch.Generator().manual_seed(seed % 2**64))

    def _sound(self, codes: Sequence[int], voice: Voice, generator: torch.Generator) -> Steps:
        if not codes:
            return torch.empty(0)
        mel = yield from self.flow(codes, voice, self.flow.noise())
        length = len(mel) * self.hift.frame_samples
        noise = torch.randn(self.hift.harmonics, length, generator=generator)
        samples = yield from self.hift(mel, noise)
        if samples.isnan().any():
            raise CheckpointError(
                f"the vocoder gave NaN with voice {voice.name!r}; that or the weights are damaged"
            )
        return samples.cpu()

    def _check_codes(self, codes: Sequence[int], owner: str) -> None:
        known = self.flow.conformer.codes
        for code in codes:
            if not 0 <= code < known:
                raise InputError(f"{owner} has the speech code {code}, outside 0 to {known - 1}")


class VocoderFiles:
    """Fetches and maps the vocoder's files. `precision` is the flow's."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._settings = read_settings(checkpoint)
        self._files = {
            FLOW_FILE: StateDict(checkpoint, FLOW_FILE, key="model"),
            HIFT_FILE: StateDict(checkpoint, HIFT_FILE),
        }

    def survey(self, ops: Ops, precision: Precision) -> tuple[Vocoder, int]:
        """A vocoder without weights, for its checks and sizes, and the bytes that they take."""
        manifest = Manifest()

        def outline(file: str, build: Callable[[Weights], T]) -> T:
            shapes = {_rename(tensor.name): tensor.shape for tensor in self._files[file].tensors}
            with self._explaining(file):
                return build(Weights(ops, {"flow": precision}, manifest, stored=shapes))

        flow = outline(FLOW_FILE, self._flow)
        return Vocoder(flow, outline(HIFT_FILE, self._hift(flow))), manifest.nbytes

    def load(self, ops: Ops, precision: Precision) -> Vocoder:
        def read(file: str, build: Callable[[Weights], T]) -> T:
            with self._explaining(file):
                tensors = self._files[file]
                return load(build, ops, {"flow": precision}, self._checkpoint, _rename, tensors)

        flow = read(FLOW_FILE, self._flow)
        return Vocoder(flow, read(HIFT_FILE, self._hift(flow)))

    def _flow(self, weights: Weights) -> Flow:
        return Flow(weights.part("flow"), self._settings)

    def _hift(self, flow: Flow) -> Callable[[Weights], Hift]:
        return lambda weights: Hift(weights, self._settings, flow.bins)

    @contextmanager
    def _explaining(self, file: str) -> Iterator[None]:
        try:
            yield
        except (KeyError, ValueError, ArithmeticError) as error:
            cause = f"missing: {error.args[0]}" if isinstance(error, KeyError) else one_line(error)
            raise CheckpointError(
                f"{file} of model {self._checkpoint.name!r} cannot be used; {cause}"
            ) from None
        except CheckpointError as error:
            raise CheckpointError(f"{file}: {error}") from None


def _rename(name: str) -> str:
    name = name.removeprefix("generator.").replace("parametrizations.weight.original", "weight_")
    return name.replace(".weight_0", ".weight_g").replace(".weight_1", ".weight_v")
