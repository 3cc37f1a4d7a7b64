"""A talker in the published layout, and its prompt and steps as the authors' code takes them."""

import torch
import transformers
from safetensors.torch import save_file

from tests import tiny
from tests.families.ming import files

MARKERS = "audio_bos audio_eos audio_pad text_eos text_pad prompt /prompt vp /vp"
MARKERS = [f"<{name}>" for name in (*MARKERS.split(), "thinker_prefix", "/thinker_prefix")]
IDS = {marker: tiny.END + 1 + i for i, marker in enumerate(MARKERS)}
FIRST_SPEECH_ID = max(IDS.values()) + 1
THINKER = 20
VOICE_CODES = 60


class Reference(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = tiny.randomized(transformers.Qwen2ForCausalLM(config))
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.thinker_to_talker_proj = torch.nn.Linear(THINKER, config.hidden_size)
            self.vp_head = torch.nn.Conv1d(files.SPEAKER, config.hidden_size, 1)
        self.requires_grad_(False)

    def embed(self, tokens):
        return self.model.model.embed_tokens(torch.tensor([IDS.get(t, t) for t in tokens]))

    def prompt(self, text_ids, speech_ids, speaker, states):
        slots = ["<audio_pad>"] * len(states)
        head = ["<prompt>", "</prompt>", "<thinker_prefix>", *slots, "</thinker_prefix>"]
        head += ["<vp>", "<audio_pad>", "</vp>"]
        pads = ["<text_pad>"] * (len(speech_ids) - len(text_ids))
        rows = self.embed([*head, "<audio_bos>", *speech_ids])
        rows += self.embed([*head, *text_ids, "<text_eos>", *pads])
        rows[3 : 3 + len(states)] = self.thinker_to_talker_proj(states)
        rows[len(states) + 5] = self.vp_head(speaker.view(1, -1, 1)).flatten()
        return rows

    def table(self, rows, token_ids):
        """Log-probabilities along `token_ids`, a step at a time."""
        steps = []
        for token_id in token_ids:
            steps.append(self.model(inputs_embeds=rows[None]).logits[0, -1].log_softmax(-1))
            rows = torch.cat([rows, self.embed([token_id]) + self.embed(["<text_pad>"])])
        return torch.stack(steps)


def write(folder):
    """Into `folder/talker`, beside a config of the whole model, and a voice in `folder/voices`."""
    talker = folder / "talker"
    files.write_vocoder(talker)
    size = FIRST_SPEECH_ID + files.write_code_book(talker)
    config = transformers.Qwen2Config(**tiny.TEXT | {"vocab_size": size})
    reference = Reference(config)
    # Sentences end soon after their least length, since a pad points to the end.
    pad = reference.embed(["<text_pad>"])[0]
    reference.model.lm_head.weight[IDS["<audio_eos>"]] = 8 * pad / pad.square().sum()
    save_file(reference.state_dict(), talker / "model.safetensors")
    config.save_pretrained(talker)
    tiny.write_json(
        talker / "config.json",
        architectures=["MingTalkerForCausalLM"],
        text_pad_id=IDS["<text_pad>"],
    )
    tokenizer = tiny.tokenizer(tiny.SPECIAL[:2], template=None)
    tokenizer.add_tokens(MARKERS)  # Not special, which is the harder case for users' text.
    tokenizer.save_pretrained(talker)
    tiny.write_json(folder / "config.json", model_type="bailingmm")
    files.write_voice(folder / "voices/anna.pt", VOICE_CODES)
    return reference
