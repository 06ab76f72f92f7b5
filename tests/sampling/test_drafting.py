"""Drafting changes how soon a response is finished, and nothing else."""

import dataclasses
import random

import numpy as np
import pytest
import torch

from lit_difrl.errors import UserError
from lit_difrl.sampling import Decoding, Engine, EngineConfig, Request, self_check
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.drafts import chances_after, grow, look_up, spelled
from lit_difrl.sampling.guessing import Guess
from lit_difrl.sampling.runner import ModelRunner
from lit_difrl.sampling.verifying import Verifier
from tests.sampling.helpers import cache_gb, forward_sizes, load, random_requests
from tests.sampling.plain import assert_same_text, plain_sample
from tests.tiny import FAMILIES, tiny_drafter

KINDS = {"mask": {"markov_width": 8}, "uniform": {"noise": "uniform"}}


@pytest.fixture(scope="module")
def drafters(folders, tmp_path_factory):
    return {
        (family, kind): tiny_drafter(tmp_path_factory.mktemp("x"), folders[family], **settings)
        for family in FAMILIES
        for kind, settings in KINDS.items()
    }


@pytest.fixture
def drafted(drafters):
    policy = load(drafters["qwen3", "mask"])
    policy.stop_ids = ()
    return policy


def guessed(chances):
    return Guess(list(chances), np.array([list(chances.values())]))


def foresee(monkeypatch, requests, expected, right):
    """Make the drafter's guesses the coming tokens, each with the chance `right`."""
    tree, chance = Verifier._tree, random.Random(0).random
    coming = {r.key: t.token_ids for r, t in zip(requests, expected, strict=True)}

    def with_foresight(self, slot, sequence, share):
        state = self.slots[slot]
        tokens = coming[sequence.request.key][len(sequence.token_ids) :] + [7] * 3
        pairs = [((t + 1) % 256, t if chance() < right else (t + 2) % 256) for t in tokens]
        # The wrong guess comes first, so that accepted rows have to be moved in the cache.
        state.guesses = [guessed({a: 0.5, b: 0.45}) for a, b in pairs[: len(state.guesses)]]
        return tree(self, slot, sequence, share)

    monkeypatch.setattr(Verifier, "_tree", with_foresight)


@pytest.mark.parametrize("seed", range(24))
def test_any_drafter_gives_the_plain_samplers_responses(drafters, monkeypatch, seed):
    choose = random.Random(seed)
    policy = load(choose.choice(list(drafters.values())))
    policy.stop_ids += tuple(choose.sample(range(256), choose.choice([0, 12])))
    decoding = Decoding(
        choose.randint(1, 30),
        temperature=choose.choice([0, 0.6, 1.5]),
        top_k=choose.choice([None, 4]),
        stop=choose.choice([[], ["a", "T"]]),
        draft=choose.choice(["model", "both", None]),
        draft_rows=choose.choice([None, 2, 9, 64]),
    )
    requests = random_requests(choose.sample(range(1, 30), 3), choose.randint(1, 2), seed)
    expected = plain_sample(policy, requests, decoding)
    foresee(monkeypatch, requests, expected, right=[0, 0.6, 1][seed % 3])
    if seed % 2:
        monkeypatch.setattr(self_check, "can_fuse", lambda policy: False)
    config = EngineConfig(
        max_active=choose.choice([1, 8]),
        cache_gb=cache_gb(policy, choose.choice([140, 4000])),
        draft_rows=choose.choice([None, 40]),
    )
    options = {"page_tokens": choose.choice([1, 4, 16]), "static_shapes": seed % 4 == 1}
    assert_same_text(Engine(policy, config, **options).generate(requests, decoding), expected)


@pytest.mark.parametrize("right, fewest, most", [(0, 40, 40), (0.6, 20, 36), (1, 12, 18)])
def test_forwards_are_all_counted_and_fall_with_right_drafts(
    drafted, monkeypatch, right, fewest, most
):
    requests, decoding = random_requests([9]), Decoding(40, draft="model", draft_rows=64)
    foresee(monkeypatch, requests, plain_sample(drafted, requests, decoding), right)
    sizes = forward_sizes(monkeypatch)
    (response,) = Engine(drafted).generate(requests, decoding)
    assert fewest <= response.forwards == len(sizes) == response.round_count <= most


def test_nothing_stale_survives_a_page_edge_or_a_preemption(drafted, monkeypatch):
    requests, decoding = random_requests([3, 5, 6, 9]), Decoding(40, draft_rows=16)
    expected = plain_sample(drafted, requests, decoding)
    foresee(monkeypatch, requests, expected, right=0.8)
    config = EngineConfig(cache_gb=cache_gb(drafted, 100))
    actual = Engine(drafted, config, page_tokens=3).generate(requests, decoding)
    assert_same_text(actual, expected)
    assert any(t.forwards == t.round_count < 30 for t in actual)


@pytest.mark.parametrize("ending", ["stop_token", "stop_string", "length"])
def test_an_ending_among_accepted_drafts_ends_the_response_there(drafted, monkeypatch, ending):
    requests, decoding = random_requests([4]), Decoding(24, 3.0, draft="model", draft_rows=64)
    whole = plain_sample(drafted, requests, decoding)
    foresee(monkeypatch, requests, whole, right=1)
    (fast,) = Engine(drafted).generate(requests, decoding)
    texts = [drafted.tokenizer.decode([token]) for token in fast.token_ids]
    place = next(
        i
        for i in range(1, 23)
        if fast.rounds[i] == fast.rounds[i + 1] and texts[i].isascii() and texts[i] not in texts[:i]
    )
    drafted.stop_ids = (fast.token_ids[place],) * (ending == "stop_token")
    decoding.stop = [texts[place]] * (ending == "stop_string")
    decoding.max_new_tokens = place + 1 if ending == "length" else 24
    (ended,) = Engine(drafted).generate(requests, decoding)
    assert (ended.token_ids, ended.stop_reason) == (fast.token_ids[: place + 1], ending)
    assert_same_text([ended], plain_sample(drafted, requests, decoding))


@pytest.mark.filterwarnings("ignore:out of memory")
@pytest.mark.parametrize("owner, name", [(ModelRunner, "guesses"), (PagedCache, "copy")])
def test_running_out_of_memory_late_in_a_round_misses_no_stop(drafted, monkeypatch, owner, name):
    requests, decoding = random_requests([5, 9, 4]), Decoding(16, draft="model", draft_rows=12)
    unstopped = plain_sample(drafted, requests, decoding)
    foresee(monkeypatch, requests, unstopped, right=1)
    works, calls = getattr(owner, name), []

    def failing_once(*arguments):
        calls.append(None)
        if len(calls) == 1:
            raise torch.OutOfMemoryError("out of memory")
        return works(*arguments)

    monkeypatch.setattr(owner, name, failing_once)
    failed = 0
    for place in range(1, 6):
        drafted.stop_ids = (unstopped[0].token_ids[place],)
        calls.clear()
        actual = Engine(drafted).generate(requests, decoding)
        assert_same_text(actual, plain_sample(drafted, requests, decoding))
        failed += bool(calls)
    assert failed


def test_no_row_lies_beyond_the_context(drafted, monkeypatch):
    drafted.context, furthest = 24, []
    drafted.register_forward_pre_hook(lambda _, inputs: furthest.append(int(inputs[1].max())))
    monkeypatch.setattr(self_check, "can_fuse", lambda policy: False)
    Engine(drafted).generate([Request([5, 6] * 8)], Decoding(8, draft_rows=64))
    assert max(furthest) == 22


def test_lookup_needs_no_drafter(folders):
    policy = load(folders["llama"], block_size=1, shift=True)
    policy.stop_ids = ()
    policy.head.weight.data[4:] = 0  # so few tokens repeat themselves
    requests, decoding = random_requests([5]), Decoding(60, temperature=0, draft="lookup")
    (response,) = Engine(policy).generate(requests, decoding)
    assert_same_text([response], plain_sample(policy, requests, decoding))
    assert response.forwards < 55


def test_the_budget_of_rows_shrinks_to_nothing_as_the_batch_grows(drafted, monkeypatch):
    sizes = forward_sizes(monkeypatch)
    for batch, rows in (1, 12), (3, 12), (12, 12), (20, 20):
        sizes.clear()
        config = EngineConfig(draft_rows=12)
        Engine(drafted, config).generate(random_requests([2], batch), Decoding(12))
        assert batch <= max(sizes[1:]) <= rows and (max(sizes[1:]) > batch) == (batch < 12)


def test_own_rows_make_forwards_independent_of_the_batch(drafted):
    drafted.head.weight.data[4:] *= 0.1
    requests, decoding = random_requests([3, 8, 20]), Decoding(30, temperature=0, draft_rows=8)
    together = Engine(drafted).generate(requests, decoding)
    alone = [Engine(drafted).generate([request], decoding)[0] for request in requests]
    assert [t.rounds for t in together] == [t.rounds for t in alone]
    assert sum(t.forwards for t in together) < 90


def test_a_drafted_model_decodes_as_its_source_does(folders, drafters):
    requests, decoding = random_requests([4, 11]), Decoding(20)
    source = load(folders["llama"], block_size=1, shift=True)
    expected = Engine(source).generate(requests, decoding)
    actual = Engine(load(drafters["llama", "uniform"])).generate(requests, decoding)
    assert_same_text(actual, expected)


@pytest.mark.parametrize(
    "model, settings, message",
    [
        ("plain", {"draft": "model"}, "needs a drafter"),
        ("plain", {"draft": "both"}, "needs a drafter"),
        ("plain", {"draft": "all"}, "draft must be one of"),
        ("plain", {"draft_rows": 65}, "between 1 and 64"),
        ("diffusion", {"draft": "lookup"}, "decoded by block diffusion"),
        ("drafted", {"block_size": 4}, "block_size must be 1"),
    ],
)
def test_drafting_that_cannot_work_is_refused(folders, drafted, model, settings, message):
    causal = {"block_size": 1, "shift": True} if model == "plain" else {}
    policy = drafted if model == "drafted" else load(folders["qwen3"], **causal)
    with pytest.raises(UserError, match=message):
        Engine(policy).generate(random_requests([3]), Decoding(4, **settings))


def test_lookup_favours_long_matches_and_frequent_followers():
    odds = look_up(spelled([1, 2, 4, 9, 2, 5, 8, 2, 6, 7, 2, 6, 1, 2]))
    assert odds[4] > odds[6] == 2 * odds[5] > 0 and len(odds) == 3
    assert list(look_up(spelled([55_296, 7, 55_296]))) == [7]
    assert look_up(spelled([1, 2, 3])) == look_up(spelled([1])) == {}


def test_a_guess_gains_from_a_match_and_loses_if_it_repeats_the_last_token():
    chances = chances_after(2, spelled([2, 4, 1, 2]), {2: 0.3, 3: 0.3, 4: 0.3})
    assert chances[4] > chances[3] > chances[2] and sum(chances.values()) < 1
    assert chances_after(2, None, {3: 0.5, 4: 0.25}) == pytest.approx({3: 4 / 7, 4: 2 / 7})


def test_rows_go_to_the_likeliest_branches():
    guesses = [guessed({1: 0.9, 2: 0.05}), guessed({3: 0.8, 4: 0.01})]
    tree = grow(0, None, guesses, noisy=[0.5, 0.25], rows=4, left=99)
    assert (tree.tokens, tree.paths[-1], tree.noisy) == ([0, 1, 3], [0, 1, 2], {2: 1})
    assert grow(0, None, guesses, noisy=[0.5, 0.25], rows=64, left=2).tokens == [0, 1, 2]


def test_each_row_must_be_worth_more_than_the_one_before():
    even = [guessed(dict.fromkeys(range(1, 11), 0.08))]
    assert grow(0, None, even, [], rows=8, left=99).tokens == [0, 1, 2, 3, 4]


def test_each_branch_goes_on_with_the_guess_for_its_own_token():
    first = guessed({1: 0.5, 2: 0.45})
    second = Guess([3, 4], np.array([[0.5, 0.5], [0.0, 1.0], [1.0, 0.0]]), before=[1, 2])
    tree = grow(0, None, [first, second], [], rows=5, left=99)
    branches = [[tree.tokens[row] for row in path] for path in tree.paths if len(path) == 3]
    assert branches == [[0, 1, 4], [0, 2, 3]] and second.after(9) == {3: 0.5, 4: 0.5}


@pytest.mark.parametrize("fused", [False, True])
def test_a_diverged_drafter_changes_no_response(drafted, monkeypatch, fused):
    if not fused:
        monkeypatch.setattr(self_check, "can_fuse", lambda policy: False)
    requests, decoding = random_requests([5]), Decoding(12, 0.0)
    expected = plain_sample(drafted, requests, decoding)
    drafted.model.draft_markov.outer.weight.data.fill_(torch.nan)
    assert_same_text(Engine(drafted).generate(requests, decoding), expected)


def test_a_long_shot_gets_a_row_only_where_rows_are_cheap():
    guesses = [guessed({1: 0.9, 2: 0.02})]
    few, many = (grow(0, None, guesses, [], rows, left=99) for rows in (8, 64))
    assert (few.tokens, many.tokens) == ([0, 1], [0, 1, 2])


def test_requests_come_and_go_with_their_own_decodings(folders):
    policy = load(folders["qwen3"], shift=True)
    decodings = [
        Decoding(9, temperature=0),
        Decoding(14, unmasking="entropy", top_k=3),
        Decoding(11, block_size=1, draft="lookup"),
        Decoding(12, temperature=0.5, block_size=1),
        Decoding(70, steps_per_block=2),
        Decoding(5, block_size=2),
    ]
    requests = [
        dataclasses.replace(request, decoding=decoding)
        for request, decoding in zip(random_requests(range(3, 9)), decodings, strict=True)
    ]
    sampler, ids, finished = Engine(policy, page_tokens=4), [], {}
    for number, request in enumerate(requests):
        ids.append(sampler.add(request))
        unwanted = sampler.add(dataclasses.replace(request, key=1))
        finished |= sampler.step()
        sampler.abort(unwanted)
        if number == 3:
            sampler.release()
    while sampler.busy:
        finished |= sampler.step()
    assert sorted(finished) == ids
    expected = [plain_sample(policy, [request], request.decoding)[0] for request in requests]
    assert_same_text([finished[id] for id in ids], expected)


def test_packed_weights_and_the_cache_last_until_the_weights_change(policy):
    sampler, rollout = Engine(policy), (random_requests([5]), Decoding(8))
    sampler.generate(*rollout)
    step = sampler._scheduler.runner
    sampler.generate(*rollout)
    assert sampler._scheduler.runner is step
    with torch.no_grad():
        policy.model.model.layers[0].mlp.up_proj.weight.neg_()
    assert_same_text(sampler.generate(*rollout), plain_sample(policy, *rollout))
