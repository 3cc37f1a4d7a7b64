"""Checkpoints in Jina's layout, and a reference made of transformers' parts."""

import copy
import json

import numpy as np
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import processors
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as omni
from transformers.models.qwen3_vl.modeling_qwen3_vl import (
    Qwen3VLVisionModel,
    Qwen3VLVisionPatchMerger,
)

from tests import tiny
from tests.families import qwen3_vl
from tests.families.qwen3_vl import END, IMAGE, START, VIDEO

TASKS, RANK, ALPHA = ("text-matching", "retrieval"), 4, 6
WIDTH = tiny.TEXT["hidden_size"]
AUDIO = {
    "d_model": 40,
    "encoder_ffn_dim": 67,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "num_mel_bins": 128,
    "n_window": 100,
    "output_dim": 56,
}
VISION = qwen3_vl.VISION | {"depth": 2, "deepstack_visual_indexes": []}
SOUND_TOKENS = ["<|audio_pad|>", "<|audio_start|>", "<|audio_end|>"]
OPTIONS = {"size": qwen3_vl.areas(4, 100)}  # Jina's own are far larger.
PROJECTIONS = [f"self_attn.{n}_proj" for n in "qkvo"] + [
    f"mlp.{n}_proj" for n in ("gate", "up", "down")
]


class Reference:
    """`tasks` is empty for a merged checkpoint. `wide` keeps the sound tower's own last layer."""

    def __init__(self, folder, size, tasks=(), wide=False):
        self.folder, self.nano, self.tasks = folder, size == "nano", tasks
        self._noise = torch.Generator().manual_seed(1)
        special = ["<|end_of_text|>", "<image>"] if self.nano else qwen3_vl.SPECIAL
        self.tokenizer = tiny.tokenizer([*special, *SOUND_TOKENS], qwen3_vl.TEMPLATE)
        self.id = self.tokenizer.convert_tokens_to_ids
        if self.nano:  # It has no tokens for turns, and appends its end.
            inner = self.tokenizer.backend_tokenizer
            inner.post_processor = processors.TemplateProcessing(
                single=f"$A {special[0]}", special_tokens=[(special[0], self.id(special[0]))]
            )
        self.processor = qwen3_vl.processor(OPTIONS, OPTIONS)
        self.processor.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

        text = tiny.TEXT | {"head_dim": 12, "rope_parameters": {"rope_theta": 70.0}}
        text_config = transformers.AutoConfig.for_model(
            "eurobert" if self.nano else "qwen3", **copy.deepcopy(text)
        )
        self.text = tiny.randomized(transformers.AutoModel.from_config(text_config))
        table = self.text.embed_tokens.weight
        table.data = table.data.bfloat16().float()  # As a compiled package keeps it.
        vision = transformers.Qwen3VLVisionConfig(**VISION)
        self.tower = tiny.randomized(Qwen3VLVisionModel(vision))
        self.tower.merger = torch.nn.Identity()
        audio = omni.Qwen2_5OmniAudioEncoderConfig(**AUDIO)
        self.sound = tiny.randomized(omni.Qwen2_5OmniAudioEncoder(audio))
        if not wide:
            self.sound.proj = torch.nn.Identity()

        self.retrained = [self.id(t) for t in SOUND_TOKENS[1:] + ([] if self.nano else [END])]
        names, heard = tasks or [None], AUDIO["output_dim" if wide else "d_model"]
        self.mergers = {t: self._shaken(Qwen3VLVisionPatchMerger(vision)) for t in names}
        self.projectors = {t: self._shaken(torch.nn.Linear(heard, WIDTH)) for t in names}
        self.rows = {t: self._random(len(self.retrained), WIDTH) for t in tasks}
        self.decoders = {t: self._adapted(t) for t in tasks} or {None: self.text}
        self._write(text | {"rms_norm_eps": text_config.rms_norm_eps})

    @torch.no_grad()
    def embed(self, parts, task=None, role=None):
        """The vector and the media's rows. Parts are strings, pictures, frames or samples."""
        task = task or ("retrieval" if self.tasks else None)
        prefix = {"query": "Query: ", "document": "Document: ", None: ""}[role]
        pieces = [(p, None) if isinstance(p, str) else self._encode(p, task) for p in parts]
        media = [rows for _, rows in pieces if rows is not None]
        text = "".join(text for text, _ in pieces)
        if media:
            turn = [{"role": "user", "content": prefix + text}]
            text = self.tokenizer.apply_chat_template(turn, tokenize=False)
        else:
            text = (prefix or "Document: ") + text
        ids = torch.tensor(self.tokenizer(text).input_ids)
        decoder = self.decoders[task]
        rows = decoder.embed_tokens(ids)
        pads = [SOUND_TOKENS[0], *(["<image>"] if self.nano else [IMAGE, VIDEO])]
        if media:
            rows[torch.isin(ids, torch.tensor(self.id(pads)))] = media = torch.cat(media)
        row = decoder(inputs_embeds=rows[None]).last_hidden_state[0, -1]
        return (row / row.norm()).numpy(), np.asarray(media)

    def _encode(self, part, task):
        if isinstance(part, np.ndarray):
            extractor = transformers.WhisperFeatureExtractor(feature_size=128)
            heard = extractor(
                part, sampling_rate=16_000, return_attention_mask=True, return_tensors="pt"
            )
            frames = heard.attention_mask.sum(-1)
            states = self.sound(heard.input_features[0, :, :frames], feature_lens=frames)
            rows = self.projectors[task](states.last_hidden_state)
            pad, start, end = SOUND_TOKENS
            return start + pad * len(rows) + end, rows
        if isinstance(part, list):
            if len(part) > 32:
                part = [part[i] for i in np.linspace(0, len(part) - 1, 32, dtype=int)]
            seen = self.processor(
                text=START + VIDEO + END, videos=[part], do_sample_frames=False, return_tensors="pt"
            )
            pixels, grid = seen.pixel_values_videos, seen.video_grid_thw
        else:
            seen = self.processor(text=START + IMAGE + END, images=[part], return_tensors="pt")
            pixels, grid = seen.pixel_values, seen.image_grid_thw
        rows = self.mergers[task](self.tower(pixels, grid_thw=grid).last_hidden_state)
        text = self.processor.tokenizer.decode(seen.input_ids[0])
        return "<image>" * len(rows) if self.nano else text, rows

    def _random(self, *shape):
        return torch.randn(shape, generator=self._noise)

    def _shaken(self, module):
        for parameter in module.parameters():
            scale = parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.5
            parameter.data = self._random(*parameter.shape) * scale
        return module

    @torch.no_grad()
    def _adapted(self, task):
        model, tensors = copy.deepcopy(self.text), {}
        model.embed_tokens.weight[self.retrained] = self.rows[task]
        for index, layer in enumerate(model.layers):
            for name in PROJECTIONS:
                weight = layer.get_submodule(name).weight
                a, b = self._random(RANK, weight.shape[1]) / 8, self._random(len(weight), RANK) / 8
                weight += ALPHA / RANK * b @ a
                stem = f"base_model.model.language_model.layers.{index}.{name}"
                tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        folder = self.folder / "adapters" / task
        folder.mkdir(parents=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        tiny.write_json(folder / "adapter_config.json", peft_type="LORA", r=RANK, lora_alpha=ALPHA)
        return model

    def _write(self, text):
        tower = "vision_tower" if self.nano else "visual"
        modules = {"language_model": self.text, tower: self.tower, "audio_tower": self.sound}
        tensors = {}
        for task in self.tasks:
            key = task.replace("-", "_")
            modules[f"mergers.{key}"] = self.mergers[task]
            modules[f"audio_projectors.{key}"] = self.projectors[task]
            tensors[f"task_token_embeddings.{key}"] = self.rows[task]
        if not self.tasks:
            modules["merger" if self.nano else "visual.merger"] = self.mergers[None]
            modules["audio_projector"] = self.projectors[None]
        for prefix, module in modules.items():
            tensors |= module.state_dict(prefix=f"{prefix}.")
        save_file(tensors, self.folder / "model.safetensors")

        config = {
            "model_type": "llava_eurobert_audio" if self.nano else "qwen3_vl_audio",
            "text_config": text,
            "vision_config": VISION | ({"out_hidden_size": 4096} if self.nano else {}),
            "audio_config": AUDIO,
        }
        for name, token in zip(["", "start_", "end_"], SOUND_TOKENS, strict=True):
            config[f"audio_{name}token_id"] = self.id(token)
        if self.nano:
            config["image_token_index"] = self.id("<image>")
        else:
            config |= {"image_token_id": self.id(IMAGE), "video_token_id": self.id(VIDEO)}
        if self.tasks:
            config["model_type"] = "jina_embeddings_v5_omni"
            config |= {"task_names": self.tasks, "special_token_ids": self.retrained}
        (self.folder / "config.json").write_text(json.dumps(config))


def sound(samples, seed=0):
    """Noise that swells and fades, so that no two stretches are alike."""
    swell = np.sin(np.arange(samples) / 900 + seed) ** 2
    return (np.random.default_rng(seed).uniform(-0.5, 0.5, samples) * swell).astype(np.float32)


def assert_same(ours, expected, gap=2e-5):
    assert ours @ expected > 0.9999
    np.testing.assert_allclose(ours, expected, rtol=0, atol=gap)
