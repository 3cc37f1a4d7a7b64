"""From logits to tokens and text: sampler, grammars, detokenizer and output parser."""
