"""What the engine promises beyond its samples: endings, errors, work done and recovery."""

import dataclasses
import gc

import pytest
import torch

from lit_difrl.errors import Interrupted, UserError
from lit_difrl.sampling import Decoding, Engine, EngineConfig, Request
from lit_difrl.sampling.cache import PagedCache
from lit_difrl.sampling.runner import ModelRunner
from lit_difrl.sampling.sequence import Sequence
from tests.sampling.helpers import cache_gb, forward_sizes, load, random_requests
from tests.sampling.plain import assert_same


def fail_to_allocate_above(monkeypatch, rows):
    def allocate(step, inputs, run=ModelRunner.run):
        is_check = step.route.paths is None
        torch.empty(2**60 * (len(inputs[0]) > rows and not is_check), dtype=torch.uint8)
        return run(step, inputs)

    monkeypatch.setattr(ModelRunner, "run", allocate)


@pytest.mark.parametrize("temperature", [0, 1, 100])
def test_a_model_that_favours_the_mask_token_ends_and_never_emits_it(folders, temperature):
    policy = load(folders["qwen2"])
    policy.model.model.embed_tokens.weight.data[:, 0] = 100
    policy.head.weight.data[policy.mask_id, 0] = 100
    decoding = Decoding(12, temperature=temperature)
    for trajectory in Engine(policy).generate(random_requests([3, 4], samples=8), decoding):
        assert 1 <= trajectory.length <= 12
        assert policy.mask_id not in trajectory.token_ids


def test_tokens_after_a_stop_token_are_kept_but_not_shown(policy):
    requests, decoding = random_requests([4]), Decoding(4, temperature=5)
    (whole,) = Engine(policy).generate(requests, decoding)
    x, stop, y, z = whole.token_ids
    policy.stop_ids = (stop, z)
    (ended,) = Engine(policy).generate(requests, Decoding(16, temperature=5))
    assert (ended.token_ids, ended.length) == ([x, stop, y, z], 2)
    assert (ended.text, ended.stop_reason) == (policy.tokenizer.decode([x]), "stop_token")


@pytest.mark.parametrize(
    "text, limit, expected",
    [
        ("ab日本cd", 99, (8, "stop_string", "ab")),
        ("ab日本cd", 8, (8, "stop_string", "ab")),
        ("a<|im_end|>日本", 99, (2, "stop_token", "a")),
        ("日本<|im_end|>", 99, (6, "stop_string", "")),
        ("abcde<|im_end|>", 5, (5, "length", "abcde")),
        ("abcde<|im_end|>", 6, (6, "stop_token", "abcde")),
    ],
)
def test_the_earliest_ending_wins(policy, text, limit, expected):
    request = Request([1] * 4, decoding=Decoding(limit, stop=["日本"]))
    ids, sequence = policy.tokenizer.encode(text + "xxxx"), Sequence(0, request, 4, 4)
    for start in range(0, len(ids), 4):
        sequence.token_ids += ids[start : start + 4]
        if ended := sequence.ending(4, policy):
            break
    assert (ended.length, ended.stop_reason, ended.text) == expected


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0}, {"top_k": 3, "top_p": 0.5, "unmasking": "entropy"}]
)
def test_logits_that_are_not_finite_raise(folders, value, settings):
    policy = load(folders["qwen2"])
    policy.model.model.embed_tokens.weight.data[:, 0] = 100  # so that the logit keeps its sign
    policy.head.weight.data[7, 0] = value
    with pytest.raises(UserError, match="not finite"):
        Engine(policy).generate(random_requests([5]), Decoding(4, **settings))


def test_a_tiny_temperature_is_greedy(policy):
    requests = random_requests([3, 8])
    cold, greedy = (Engine(policy).generate(requests, Decoding(8, t)) for t in (1e-8, 0))
    assert [t.token_ids for t in cold] == [t.token_ids for t in greedy]


def test_a_group_shares_one_prefill_and_a_finished_block_costs_no_forward(policy, monkeypatch):
    sizes, engine = forward_sizes(monkeypatch), Engine(policy)
    policy.stop_ids = ()
    engine.generate(random_requests([20, 12], samples=3), Decoding(8, unmasking="static"))
    assert sizes == [40, 24, 24, 24, 24, 48, 24, 24, 24]
    assert engine.forward_tokens == 20 + 12 + sum(sizes[1:])  # less the prefill's padding


def test_a_finished_sequence_is_replaced_at_once_and_streamed_first(policy):
    policy.stop_ids = ()
    requests = [Request([1, 2, 3, 4], max_new_tokens=limit) for limit in (16, 4, 4, 4, 4)]
    engine, active = Engine(policy, EngineConfig(max_active=2)), []
    stream = engine.stream(requests, Decoding(16, unmasking="static"), active.append)
    assert [index for index, _ in stream] == [1, 2, 3, 0, 4]
    assert [len(responses) for responses in active] == [2] * 16


def test_a_long_limit_takes_cache_only_for_the_tokens_used(policy):
    policy.stop_ids = tuple(range(128))
    engine, active = Engine(policy, EngineConfig(cache_gb=cache_gb(policy, 2048))), []
    engine.generate(random_requests([6] * 12), Decoding(2000), active.append)
    assert len(active[0]) == 12


def test_an_observer_sees_tokens_in_the_order_of_their_rounds(policy):
    seen = []
    (done,) = Engine(policy).generate(random_requests([6]), Decoding(6), seen.append)
    assert len(seen) == max(done.rounds) + 1
    for now, responses in enumerate(seen):
        known = [t if r <= now else None for t, r in zip(done.token_ids, done.rounds, strict=True)]
        assert responses[0] == known[: 2 if now <= max(done.rounds[:2]) else 6]


def test_sampling_leaves_no_trace_on_its_caller(policy):
    requests, decoding = random_requests([5, 9]), Decoding(8)
    expected, state = Engine(policy).generate(requests, decoding), torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        for index, trajectory in Engine(policy).stream(requests, decoding):
            assert torch.is_grad_enabled() and torch.is_autocast_enabled("cpu")
            assert trajectory == expected[index]
    assert torch.equal(torch.get_rng_state(), state)


def test_the_cache_is_freed_without_waiting_for_the_garbage_collector(policy):
    def caches():
        return sum(type(thing) is PagedCache for thing in gc.get_objects(0))

    gc.disable()
    try:
        before, engine = caches(), Engine(policy)
        during = [caches() for _ in engine.stream(random_requests([5]), Decoding(4))]
        engine.release()
        assert (during, caches()) == ([before + 1], before)
    finally:
        gc.enable()


def test_poll_can_abandon_the_work(policy, monkeypatch):
    sizes = forward_sizes(monkeypatch)

    def poll():
        if len(sizes) == 3:
            raise Interrupted

    with pytest.raises(Interrupted):
        Engine(policy, poll=poll).generate(random_requests([5]), Decoding(16))
    assert len(sizes) == 3


def test_bf16_log_probabilities_are_close_to_those_of_fp32(policy):
    requests, decoding = random_requests([3, 70]), Decoding(1, temperature=0, steps_per_block=1)
    exact = Engine(policy).generate(requests, decoding)
    rounded = Engine(policy.plain_copy(torch.bfloat16)).generate(requests, decoding)
    for ours, theirs in zip(rounded, exact, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=0.15)


def test_out_of_memory_halves_the_batch_and_changes_no_sample(policy, monkeypatch):
    requests, decoding = random_requests([4, 5, 6, 7], samples=2), Decoding(10)
    requests[0] = dataclasses.replace(requests[0], max_new_tokens=1)  # ends before the failure
    expected = Engine(policy).generate(requests, decoding)
    fail_to_allocate_above(monkeypatch, 36)
    with pytest.warns(UserWarning, match="out of memory; sampling . sequences"):
        streamed = list(Engine(policy).stream(requests, decoding))
    assert sorted(index for index, _ in streamed) == list(range(8))
    assert_same([dict(streamed)[index] for index in range(8)], expected)


def test_out_of_memory_in_a_prefill_reads_fewer_prompts_at_once(policy, monkeypatch):
    requests, decoding = random_requests([40] * 4), Decoding(4)
    expected = Engine(policy).generate(requests, decoding)
    fail_to_allocate_above(monkeypatch, 50)
    with pytest.warns(UserWarning, match="out of memory"):
        assert_same(Engine(policy).generate(requests, decoding), expected)


def test_out_of_memory_with_one_sequence_is_explained(policy, monkeypatch):
    fail_to_allocate_above(monkeypatch, 0)
    with pytest.raises(UserError, match="one sequence at a time"), pytest.warns(UserWarning):
        Engine(policy).generate(random_requests([4, 4]), Decoding(4))


def test_no_requests_give_no_trajectories(policy):
    assert Engine(policy).generate([], Decoding()) == []


def test_a_response_may_fill_the_context_exactly(policy):
    policy.context, policy.stop_ids = 16, ()
    assert Engine(policy).generate(random_requests([5]), Decoding(11))[0].length == 11
    assert not Engine(policy).fits(random_requests([5])[0], Decoding(12))


@pytest.mark.parametrize(
    "request_, settings, message",
    [
        (Request([]), {}, "prompt is empty"),
        (Request([1, 264]), {}, "token id 264"),
        (Request([-1]), {}, "token id -1"),
        (Request([1], max_new_tokens=0), {}, "at least 1"),
        (Request([1] * 2040), {"max_new_tokens": 9}, "context of 2048"),
        (Request([1]), {"steps_per_block": 5}, "between 1 and the block size"),
        (Request([1]), {"temperature": -1, "top_p": 0}, "temperature.*top_p"),
        (Request([1]), {"stop": "end"}, "stop must be a list of str, not 'end'"),
        (Request([1]), {"unmasking": "best"}, "unmasking must be one of"),
    ],
)
def test_impossible_requests_are_refused(policy, request_, settings, message):
    with pytest.raises(UserError, match=message):
        Engine(policy).generate([request_], Decoding(**settings))


def test_a_cache_too_small_for_one_sequence_is_refused(policy):
    engine = Engine(policy, EngineConfig(cache_gb=cache_gb(policy, 64)))
    with pytest.raises(UserError, match="cannot hold one sequence of 68 tokens"):
        engine.generate(random_requests([4]), Decoding(64))
