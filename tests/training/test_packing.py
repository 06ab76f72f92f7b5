import pytest

from lit_difrl.training.example import Example
from lit_difrl.training.packing import Grid, pack
from lit_difrl.training.plan import plan_updates
from lit_difrl.training.states import Blocks
from tests.training.helpers import made_up

GRID = Grid(block_size=4, shift=False, mask_id=0)


def example(prompt, tokens, **place):
    sample = made_up(prompt, list(range(tokens)), **place)
    return Example(sample, Blocks(sample.trajectory, 4, 0).rounds(once=True))


def sizes(batches):
    return [len(batch.token_ids) for batch in batches]


def test_rounds_share_the_clean_tokens_and_samples_share_the_prompt():
    group = [example(16, 8, index=index) for index in range(3)]
    # The last block is needed only as states: one for each of the 8 rounds.
    assert sizes(pack(group, GRID, 4096)) == [16 + 3 * (4 + 8 * 4)]


def test_an_autoregressive_pass_runs_clean_tokens_only():
    assert sizes(pack([example(16, 8)], Grid(1, True, 0), 4096)) == [16 + 7]


def test_two_objectives_run_their_common_states_once():
    first = example(16, 8)
    second = Example(first.sample, Blocks(first.sample.trajectory, 4, 0).one_round())
    assert sizes(pack([first, second], GRID, 4096)) == sizes(pack([first], GRID, 4096))


@pytest.mark.parametrize("budget", [1, 120, 200])
def test_a_long_sequence_is_split_and_each_token_is_scored_once(budget):
    examples = [example(8, 80), example(5, 7, slot=1), example(3, 21, slot=2)]
    batches = pack(examples, GRID, budget)
    assert len(batches) > 1
    assert max(sizes(batches)) <= max(budget, 88 * 1.25)
    for one in examples:
        found = [i for b in batches for read in b.reads if read.example is one for i in read.index]
        assert sorted(found) == list(range(one.size))


def test_updates_are_even_keep_groups_together_and_balance_ranks():
    examples = [example(4, 4 * (1 + s % 4), slot=s, index=i) for s in range(5) for i in range(2)]
    first, second = (plan_updates(examples, 4, 7, rank, 2) for rank in range(2))
    assert [len(share.everyone) for share in first] == [3, 3, 4]
    slots = [e.sample.slot for share in first for e in share.everyone]
    assert slots[::2] == slots[1::2] != sorted(slots[::2])
    for ours, theirs in zip(first, second, strict=True):
        assert ours.everyone == theirs.everyone
        assert sorted(map(id, ours.own + theirs.own)) == sorted(map(id, ours.everyone))


def test_one_long_sequence_gets_a_rank_to_itself():
    examples = [example(4, 8, slot=slot) for slot in range(4)] + [example(4, 40, slot=4)]
    counts = [len(plan_updates(examples, None, 0, rank, 2)[0].own) for rank in range(2)]
    assert counts == [1, 4]
