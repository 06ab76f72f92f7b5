from collections import Counter

import pytest

from lit_difrl.data import Source, Stage
from lit_difrl.data.stream import Mixture, PromptStream
from tests.data.helpers import load, numbered


def stream(*sources, size, seed=0, **ordering):
    made = PromptStream([Mixture(sources, **ordering)], size)
    made.seed = seed
    return made


def ids(prompts, steps):
    return [row.id for step in steps for row in prompts.batch(step).rows]


def test_batches_stay_full_across_epochs_that_each_visit_every_row():
    prompts = stream(load(numbered(10)), size=4)
    seen = ids(prompts, range(1, 6))
    assert sorted(seen[:10]) == sorted(seen[10:]) == [f"q{n}" for n in range(10)]
    assert seen[:10] != seen[10:] and seen[:10] != sorted(seen[:10])
    batches = [prompts.batch(step) for step in range(1, 6)]
    assert [batch.ends_epoch for batch in batches] == [False, False, True, False, True]
    assert [batch.epoch for batch in batches] == pytest.approx([0.4, 0.8, 1.2, 1.6, 2.0])
    assert prompts.steps_per_epoch == 2.5


def test_a_batch_can_be_larger_than_the_data():
    assert Counter(ids(stream(load(numbered(2)), size=6), [1])) == {"q0": 3, "q1": 3}


@pytest.mark.parametrize("order", ["shuffled", "random"])
def test_a_batch_depends_on_the_seed_and_the_step_alone(order):
    rows = load(numbered(10))
    straight = ids(stream(rows, size=4, order=order), range(1, 10))
    assert ids(stream(rows, size=4, order=order), [9, 2]) == straight[32:] + straight[4:8]
    assert ids(stream(rows, size=4, order=order, seed=1), range(1, 10)) != straight


def test_random_draws_are_with_replacement():
    prompts = stream(load(numbered(20)), size=20, order="random")
    assert len(set(ids(prompts, [1]))) < 20 == len(set(ids(prompts, range(1, 12))))


def test_the_first_epochs_can_keep_the_files_order():
    prompts = stream(load(numbered(8)), size=8, ordered_epochs=2)
    assert (
        ids(prompts, [1]) == ids(prompts, [2]) == [f"q{n}" for n in range(8)] != ids(prompts, [3])
    )


def test_sources_come_up_at_their_rates():
    rare, common = load(numbered(10, "a"), repeat=0.3), load(numbered(2, "b"), repeat=2.5)
    prompts = stream(rare, common, size=8)
    epochs = [Counter(ids(prompts, [step])) for step in range(1, 21)]
    assert all(sorted([epoch["b0"], epoch["b1"]]) == [2, 3] for epoch in epochs)
    assert all(len(epoch) == 5 for epoch in epochs)
    assert len(set().union(*epochs)) == 12


def test_each_stage_has_its_own_rows_and_length():
    stages = [Stage("one", [Source("a")], steps=2), Stage("two", [Source("b")], epochs=1.1)]
    mixtures = [Mixture([load(numbered(20, name))]) for name in "ab"]
    prompts = PromptStream(mixtures, 2, stages)
    assert (prompts.stage_ends, prompts.total_steps) == ({"one": 2, "two": 13}, 13)
    batches = [prompts.batch(step) for step in range(1, 14)]
    assert [batch.stage for batch in batches] == ["one"] * 2 + ["two"] * 11
    assert sorted(ids(prompts, range(3, 13))) == sorted(f"b{n}" for n in range(20))


def test_the_fingerprint_follows_the_rows_and_their_format_but_not_the_path():
    def fingerprint(source, **settings):
        return stream(load(source, **settings), size=1).fingerprint

    original = fingerprint(numbered(3))
    assert fingerprint("./rows.jsonl") == original
    assert fingerprint("rows.jsonl", system="Be brief.") != original
    assert fingerprint(numbered(3, "x")) != original
