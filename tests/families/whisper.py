import numpy as np
import transformers

from tests import tiny

ROWS, WINDOW = 150, 3  # In seconds.
NAMES = "endoftext startoftranscript en de fr translate transcribe startoflm startofprev"
SPECIAL = [f"<|{name}|>" for name in (*NAMES.split(), "nospeech", "notimestamps")]
END, START, ENGLISH, GERMAN, FRENCH, TRANSLATE, TRANSCRIBE, _, PREVIOUS, _, NO_TIMES = range(
    tiny.START, tiny.START + len(SPECIAL)
)


def write(folder, bins=80, decoder_layers=2):
    config = transformers.WhisperConfig(
        vocab_size=NO_TIMES + 2 + ROWS,
        num_mel_bins=bins,
        d_model=36,
        encoder_layers=2,
        decoder_layers=decoder_layers,
        encoder_attention_heads=2,
        decoder_attention_heads=3,
        encoder_ffn_dim=67,
        decoder_ffn_dim=53,
        max_source_positions=ROWS,
        max_target_positions=70,
        decoder_start_token_id=START,
        begin_suppress_tokens=None,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], END),
    )
    model = tiny.randomized(transformers.WhisperForConditionalGeneration(config))
    # With embeddings as large as the others', a tied head would only repeat the last token.
    model.model.decoder.embed_tokens.weight.data *= 0.3
    for convolution in (model.model.encoder.conv1, model.model.encoder.conv2):
        convolution.weight.data *= convolution.in_channels**-0.5 * 3
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=START,
        eos_token_id=END,
        pad_token_id=END,
        is_multilingual=True,
        lang_to_id={"<|en|>": ENGLISH, "<|de|>": GERMAN, "<|fr|>": FRENCH},
        task_to_id={"translate": TRANSLATE, "transcribe": TRANSCRIBE},
        no_timestamps_token_id=NO_TIMES,
        max_initial_timestamp_index=50,
        suppress_tokens=[1, 2, 7, *range(END + 1, NO_TIMES)],
        max_length=70,
    )
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer(SPECIAL, template=None)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    return model


def babble(seconds, seed=0):
    """At 16 kHz: a gliding buzz that comes in syllables."""
    time = np.arange(round(16_000 * seconds)) / 16_000
    pitch = 140 + 25 * seed + 30 * np.sin(2 * time + seed)
    buzz = np.cumsum(pitch) / 16_000 % 1 - 0.5
    return (buzz * np.maximum(0, np.sin(2 * np.pi * 2 * time) + 0.3) ** 2 / 2).astype(np.float32)
