"""The talker's side files, in the published names and layouts, with seeded numbers.

Each tensor is drawn by its name from numpy's `RandomState`, whose stream never changes.
tests/models/ming_stages.json holds what the authors' code makes of exactly these numbers.
"""

import zlib
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer, models

BINS, SPEAKER = 80, 192


class Sizes(NamedTuple):
    codes: int = 64
    encoder: int = 32
    encoder_blocks: int = 2
    frames_per_code: int = 1
    estimator: int = 24
    middle: int = 2
    blocks: int = 2
    heads: int = 2
    head: int = 16
    hift: int = 32


TINY = Sizes()
ASSUMED = Sizes(4096, 512, 6, 1, 256, 12, 4, 8, 64, 512)  # CosyVoice 2's.

SETTINGS = """\
__set_seed: !apply:random.seed [1986]
sample_rate: 24000
chunk_size: 50
flow: !new:audio_detokenizer.flow.flow.CausalMaskedDiffWithXvec
    encoder: !new:audio_detokenizer.transformer.upsample_encoder_new_mel.UpsampleConformerEncoder
        pos_enc_layer_type: 'rel_pos_espnet'
        static_chunk_size: !ref <chunk_size> * 1
    decoder: !new:audio_detokenizer.flow.flow_matching.CausalConditionalCFM
        cfm_params: !new:omegaconf.DictConfig
            content: {{t_scheduler: 'cosine', inference_cfg_rate: 0.7}}
        estimator: !new:audio_detokenizer.flow.decoder.CausalConditionalDecoder
            num_heads: {heads}
            act_fn: 'gelu'
hift: !new:audio_detokenizer.hifigan.generator.HiFTGenerator
    sampling_rate: !ref <sample_rate>
    nsf_sigma: 3e-3
    upsample_rates: [8, 5, 3]
    source_resblock_dilation_sizes: [[1, 3, 5], [1, 3, 5], [1, 3, 5]]
feat_extractor: !name:matcha.utils.audio.mel_spectrogram
"""


def _stream(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def normal(name, *shape):
    return torch.from_numpy(_stream(name).standard_normal(shape).astype(np.float32))


def codes(name, count, sizes=TINY):
    return _stream(name).randint(sizes.codes, size=count).tolist()


class _Tensors(dict):
    def draw(self, name, *shape, mean=0.0, deviation=1.0):
        self[name] = mean + deviation * normal(name, *shape)

    def layer(self, name, *shape, bias=True, gain=1.0):
        self.draw(f"{name}.weight", *shape, deviation=gain * prod(shape[1:]) ** -0.5)
        if bias:
            self.draw(f"{name}.bias", shape[0], deviation=0.1)

    def norm(self, name, width):
        self.draw(f"{name}.weight", width, mean=1.0, deviation=0.1)
        self.draw(f"{name}.bias", width, deviation=0.1)

    def normed(self, name, *shape, outputs=None, gain=1.0):
        self.draw(f"{name}.weight_v", *shape)
        self.draw(f"{name}.weight_g", shape[0], 1, 1, mean=gain, deviation=gain / 10)
        self.draw(f"{name}.bias", outputs or shape[0], deviation=0.1)


def flow_tensors(sizes=TINY):
    tensors, width = _Tensors(), sizes.encoder
    tensors.draw("input_embedding.weight", sizes.codes, width)
    tensors.layer("spk_embed_affine_layer", BINS, SPEAKER, gain=10)
    for up, count in [("", sizes.encoder_blocks), ("up_", 4)]:
        tensors.layer(f"encoder.{up}embed.out.0", width, width)
        tensors.norm(f"encoder.{up}embed.out.1", width)
        for block in (f"encoder.{up}encoders.{i}" for i in range(count)):
            for name in ["q", "k", "v", "out", "pos"]:
                tensors.layer(f"{block}.self_attn.linear_{name}", width, width, bias=name != "pos")
            for name in "uv":
                shape = sizes.heads, width // sizes.heads
                tensors.draw(f"{block}.self_attn.pos_bias_{name}", *shape)
            tensors.layer(f"{block}.feed_forward.w_1", 4 * width, width)
            tensors.layer(f"{block}.feed_forward.w_2", width, 4 * width)
            tensors.norm(f"{block}.norm_mha", width)
            tensors.norm(f"{block}.norm_ff", width)
    tensors.layer("encoder.pre_lookahead_layer.conv1", width, width, 4)
    tensors.layer("encoder.pre_lookahead_layer.conv2", width, width, 3)
    tensors.layer("encoder.up_layer.conv", width, width, 2 * sizes.frames_per_code + 1)
    tensors.norm("encoder.after_norm", width)
    tensors.layer("encoder_proj", BINS, width)
    return dict(tensors) | {f"decoder.estimator.{k}": x for k, x in _estimator(sizes).items()}


def _estimator(sizes):
    tensors, width, inner = _Tensors(), sizes.estimator, sizes.heads * sizes.head

    def unit(name, inputs):
        tensors.layer(f"{name}.block.0", width, inputs, 3)
        tensors.norm(f"{name}.block.2", width)

    tensors.layer("time_mlp.linear_1", 4 * width, 4 * BINS)
    tensors.layer("time_mlp.linear_2", 4 * width, 4 * width)
    ends = {"down_blocks.0": 4 * BINS, "up_blocks.0": 2 * width}
    for stage, inputs in (ends | {f"mid_blocks.{i}": width for i in range(sizes.middle)}).items():
        unit(f"{stage}.0.block1", inputs)
        unit(f"{stage}.0.block2", width)
        tensors.layer(f"{stage}.0.mlp.1", width, 4 * width)
        tensors.layer(f"{stage}.0.res_conv", width, inputs, 1, gain=0.7)
        for block in (f"{stage}.1.{i}" for i in range(sizes.blocks)):
            for name in "qkv":
                tensors.layer(f"{block}.attn1.to_{name}", inner, width, bias=False)
            tensors.layer(f"{block}.attn1.to_out.0", width, inner)
            tensors.layer(f"{block}.ff.net.0.proj", 4 * width, width)
            tensors.layer(f"{block}.ff.net.2", width, 4 * width)
            tensors.norm(f"{block}.norm1", width)
            tensors.norm(f"{block}.norm3", width)
    for stage in ends:
        tensors.layer(f"{stage}.2", width, width, 3)
    unit("final_block", width)
    tensors.layer("final_proj", BINS, width, 1)
    return tensors


def hift_tensors(sizes=TINY):
    tensors, width = _Tensors(), sizes.hift

    def residual(name, taps):
        for place in (f"{side}.{i}" for side in (1, 2) for i in range(3)):
            tensors.normed(f"{name}.convs{place}", width, width, taps, gain=0.4)
            tensors.draw(f"{name}.activations{place}.alpha", width, mean=1.0, deviation=0.2)

    for i in range(5):
        tensors.normed(f"f0_predictor.condnet.{2 * i}", width, width if i else BINS, 3)
    tensors.layer("f0_predictor.classifier", 1, width, gain=100)  # Some frames voiced, some not.
    tensors.layer("m_source.l_linear", 1, 9, gain=3)
    tensors.normed("conv_pre", width, BINS, 7)
    for stage, (up, down, source) in enumerate([(16, 30, 7), (11, 6, 7), (7, 1, 11)]):
        width //= 2
        tensors.normed(f"ups.{stage}", 2 * width, width, up, outputs=width)
        tensors.layer(f"source_downs.{stage}", width, 18, down)
        residual(f"source_resblocks.{stage}", source)
        for i, taps in enumerate([3, 7, 11]):
            residual(f"resblocks.{3 * stage + i}", taps)
    tensors.normed("conv_post", 18, width, 7, gain=0.5)
    return dict(tensors)


def write_vocoder(folder, sizes=TINY):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "audio_detokenizer_stream.yaml").write_text(SETTINGS.format(heads=sizes.heads))
    torch.save({"model": flow_tensors(sizes), "epoch": 3}, folder / "flow_stream.pt")
    hift = {f"generator.{name}": x for name, x in hift_tensors(sizes).items()}
    torch.save(hift, folder / "hift_v2.pt")


def write_code_book(folder, sizes=TINY):
    """Id i is code i. Id `sizes.codes + i` is codes 2i and 2i + 1. Returns the number of ids."""
    (folder / "s3_bpe").mkdir(parents=True, exist_ok=True)
    letters = [chr(0x4E00 + code) for code in range(sizes.codes)]
    merges = list(zip(letters[::2], letters[1::2], strict=True))
    vocabulary = {token: i for i, token in enumerate([*letters, *map("".join, merges)])}
    Tokenizer(models.BPE(vocabulary, merges)).save(str(folder / "s3_bpe/tokenizer.json"))
    lines = "".join(f"{code}\t{letter}\n" for code, letter in enumerate(letters))
    (folder / "s3_bpe/char_mapping.txt").write_text(lines, encoding="utf-8")
    return len(vocabulary)


def voice_entries(length=21, sizes=TINY):
    def tokens(name):
        return torch.tensor([codes(name, length, sizes)], dtype=torch.int32)

    return {
        "prompt_text": "Good day.",
        "prompt_speech_token": tokens("talker's reference"),
        "vp_emb": normal("talker's speaker", 1, SPEAKER),
        "flow_prompt_speech_token": tokens("flow's reference"),
        "prompt_speech_feat": normal("reference mel", 1, length * sizes.frames_per_code, BINS),
        "flow_embedding": normal("flow's speaker", 1, SPEAKER),
    }


def write_voice(path, length=21, sizes=TINY, **changes):
    """An entry that is changed to None is left out."""
    entries = voice_entries(length, sizes) | changes
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({key: value for key, value in entries.items() if value is not None}, path)
    return path
