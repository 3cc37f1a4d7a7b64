"""Holding a reply to the reference model."""

import torch

# Enough keywords to see the whole distribution at each of a fixed number of steps.
OBSERVED = {"max_tokens": 16, "ignore_eos": True, "top_logprobs": 10**6}


def table(reply):
    """`[steps, vocabulary]` log-probabilities."""
    return torch.tensor([[step[i] for i in range(len(step))] for step in reply.logprobs])


@torch.no_grad()
def reference_table(model, reply, input_ids, **inputs):
    """The reference's log-probabilities along the reply's own tokens."""
    answer = torch.tensor([reply.token_ids[:-1]], dtype=torch.long)
    whole = torch.cat([torch.as_tensor(input_ids).view(1, -1), answer], dim=1)
    inputs.pop("attention_mask", None)
    for name in [name for name in inputs if name.endswith("token_type_ids")]:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(answer)], dim=1)
    return model(input_ids=whole, **inputs).logits[0, -len(reply.token_ids) :].log_softmax(-1)


def largest_gap(ours, theirs):
    return float((ours - theirs).abs().max())


def mean_kl(ours, theirs):
    return float((theirs.exp() * (theirs - ours)).sum(-1).mean())
