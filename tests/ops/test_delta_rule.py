import pytest
import torch

from inlaid.ops import CONTINUED, FRESH, DeltaRule, Norm

SHAPES = [(2, 6, 13, 35, 4), (1, 1, 128, 128, 2), (3, 3, 8, 70, 5)]


def rule_and_inputs(rows, key_heads, heads, key_size, size, taps):
    channels = 2 * key_heads * key_size + heads * size
    norm = Norm(torch.randn(size), None, 1e-6, centered=False)
    rule = DeltaRule(key_heads, key_size, torch.randn(taps, channels), torch.rand(heads) / 8, norm)
    return rule, torch.randn(rows, channels + heads * size), 4 * torch.randn(rows, 2 * heads)


def run(ops, rule, state, x, gates, *sequences):
    """A sequence is its rows, the slot that it reads, and the slots to fill by its row's number."""
    slots = [
        [CONTINUED if number else source, targets.get(number, -1)]
        for rows, source, targets in sequences
        for number in range(len(rows))
    ]
    rows = [row for own, _, _ in sequences for row in own]
    return ops.delta_rule(x[rows], gates[rows], rule, state, torch.tensor(slots))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_kernel_is_its_twin_from_every_kind_of_slot(native, twin, shape):
    rule, x, gates = rule_and_inputs(40, *shape)

    def steps(ops):
        state = ops.new_slots(6, rule.state_floats).fill_(torch.nan)
        step = [(range(20), FRESH, {7: 0, 19: 1}), (range(20, 21), FRESH, {0: 2})]
        first = run(ops, rule, state, x, gates, *step)
        step = [(range(21, 23), 2, {1: 3}), (range(23, 30), 0, {6: 4}), (range(30, 31), 1, {0: 5})]
        second = run(ops, rule, state, x, gates, *step)
        return torch.cat([first, second, run(ops, rule, state, x, gates, (range(31, 40), 3, {}))])

    torch.testing.assert_close(steps(native), steps(twin), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_bits_are_the_same_in_any_chunks(native, shape):
    rule, x, gates = rule_and_inputs(30, *shape)
    state = native.new_slots(5, rule.state_floats)
    whole = run(native, rule, state, x, gates, (range(30), FRESH, {}))
    chunks = [range(1), range(1, 3), range(3, 4), range(4, 19), range(19, 30)]
    parts = [
        run(
            native,
            rule,
            state,
            x,
            gates,
            (rows, slot - 1 if slot else FRESH, {len(rows) - 1: slot}),
        )
        for slot, rows in enumerate(chunks)
    ]
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("sequence", [(2, {}), (FRESH, {0: 2}), (-3, {}), (CONTINUED, {})])
def test_a_slot_outside_the_state_is_refused(native, sequence):
    rule, x, gates = rule_and_inputs(1, *SHAPES[0])
    with pytest.raises(ValueError, match=r"slot|begin"):
        run(native, rule, native.new_slots(2, rule.state_floats), x, gates, (range(1), *sequence))
