"""The engine gives what a plain sampler gives, however it is configured."""

import dataclasses
import itertools
import random

import pytest
import torch

from lit_difrl.policy import Lora
from lit_difrl.sampling import Decoding, Engine, EngineConfig, Request
from tests.sampling.helpers import cache_gb, load, random_requests
from tests.sampling.plain import assert_same, plain_sample, stock_model
from tests.tiny import FAMILIES

RULES = ["static", "dynamic", "sequential", "entropy"]


@pytest.mark.parametrize("shift", [False, True])
@pytest.mark.parametrize("rule", RULES)
def test_every_rule_at_every_prompt_length(folders, rule, shift):
    policy = load(folders["qwen3"], shift=shift)
    requests = random_requests(range(1, 9))
    decoding = Decoding(10, unmasking=rule, threshold=0.4, entropy_bound=4.0)
    expected = plain_sample(policy, requests, decoding)

    assert_same(Engine(policy).generate(requests, decoding), expected)
    parallel = any(len(set(t.rounds)) < len(t.rounds) for t in expected)
    assert parallel == (rule in ("dynamic", "entropy"))
    assert any(t.rounds != sorted(t.rounds) for t in expected) == (rule != "sequential")


@pytest.mark.parametrize("seed", range(32))
def test_random_settings(folders, seed):
    choose = random.Random(seed)
    policy = load(folders[choose.choice(list(FAMILIES))], shift=seed // 4 % 2 == 1)
    policy.stop_ids += tuple(choose.sample(range(256), choose.choice([0, 12])))
    size = choose.choice([1, 2, 3, 4, 5, 8])
    decoding = Decoding(
        max_new_tokens=choose.randint(1, 20) + 32 * (seed % 5 == 0),
        temperature=choose.choice([0, 0.7, 1, 1.6]),
        unmasking=RULES[seed % 4],
        threshold=choose.uniform(0.1, 0.7),
        entropy_bound=choose.uniform(1, 8),
        steps_per_block=choose.randint(1, size),
        top_k=choose.choice([None, None, 1, 5, 1000]),
        top_p=choose.choice([1, 1, 0.9, 0.4]),
        stop=choose.choice([[], list("aeiouAEIOU")]),
        block_size=size,
    )
    lengths = [choose.randint(1, 24) for _ in range(3)]
    requests = [
        dataclasses.replace(request, max_new_tokens=choose.choice([None, None, 3, 50]))
        for request in random_requests(lengths, samples=2, seed=seed)
    ]
    page = choose.choice([1, 3, 8, 64])
    tight = cache_gb(policy, max(lengths) + decoding.max_new_tokens + size + page)
    config = EngineConfig(
        max_active=choose.choice([1, 2, 5, 64]),
        cache_gb=choose.choice([None, tight, 2 * tight]),
        prefill_tokens=choose.choice([1, 20, 4096]),
    )
    engine = Engine(policy, config, page_tokens=page, static_shapes=choose.random() < 0.5)

    assert_same(engine.generate(requests, decoding), plain_sample(policy, requests, decoding))


@pytest.mark.parametrize("shift, static", [(False, False), (True, False), (True, True)])
def test_sequences_sent_back_by_a_full_cache_do_not_change(folders, shift, static):
    policy = load(folders["qwen2"], shift=shift)
    requests, decoding = random_requests([2, 5, 7], samples=2), Decoding(24, threshold=0.4)
    config = EngineConfig(cache_gb=cache_gb(policy, 64))
    engine, batches = Engine(policy, config, page_tokens=4, static_shapes=static), []

    actual = engine.generate(requests, decoding, lambda responses: batches.append(set(responses)))

    assert_same(actual, plain_sample(policy, requests, decoding))
    pairs = list(itertools.pairwise(batches))
    starts = [sum(i in now - before for before, now in pairs) + (i in batches[0]) for i in range(6)]
    assert max(starts) > 1, "no sequence was preempted, so this tested nothing"


@pytest.mark.parametrize("static", [False, True])
def test_a_batch_larger_than_the_smallest_padded_shape(policy, static):
    requests, decoding = random_requests(range(3, 14), samples=2), Decoding(6, threshold=0.4)
    engine = Engine(policy, EngineConfig(max_active=13), page_tokens=4, static_shapes=static)
    assert_same(engine.generate(requests, decoding), plain_sample(policy, requests, decoding))


@pytest.mark.parametrize("width", [1, 2, 6])
def test_stop_strings_within_and_across_blocks(policy, width):
    policy.head.weight.data[94:259] = 0  # leaves printable characters likeliest
    (request,), decoding = random_requests([5]), Decoding(20, temperature=0)
    (whole,) = Engine(policy).generate([request], decoding)
    assert len(whole.text) == 20
    for start in range(0, 14, 3):
        stop = whole.text[start : start + width]
        stopping = dataclasses.replace(decoding, stop=["never", stop])
        (actual,) = Engine(policy).generate([request], stopping)
        assert (actual.text, actual.stop_reason) == (whole.text.split(stop)[0], "stop_string")
        assert_same([actual], plain_sample(policy, [request], stopping))


def test_an_adapter_that_is_not_merged(folders):
    policy = load(folders["qwen3"], lora=Lora(rank=2))
    generator = torch.Generator().manual_seed(0)
    for parameter in policy.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    requests, decoding = random_requests([3, 6]), Decoding(8)
    expected = plain_sample(policy.plain_copy(), requests, decoding)
    assert_same(Engine(policy).generate(requests, decoding), expected)


def test_greedy_output_is_the_same_alone_and_in_any_batch(policy):
    requests, decoding = random_requests([1, 4, 6, 11, 70, 131]), Decoding(12, temperature=0)
    alone = [Engine(policy).generate([request], decoding)[0] for request in requests]
    assert_same(Engine(policy).generate(requests, decoding), alone)
    engine = Engine(policy, EngineConfig(max_active=4))
    assert_same(engine.generate(requests[::-1], decoding), alone[::-1])


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_blocks_of_one_with_shift_equal_transformers_generate(folders, family):
    policy = load(folders[family], block_size=1, shift=True)
    policy.stop_ids += tuple(range(0, 256, 20))
    model, requests = stock_model(policy), random_requests([1, 2, 9, 70])
    actual = Engine(policy).generate(requests, Decoding(16, temperature=0))
    for request, trajectory in zip(requests, actual, strict=True):
        prompt = torch.tensor([request.prompt_ids])
        expected = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=16,
            eos_token_id=list(policy.stop_ids),
        )
        assert trajectory.token_ids == expected[0, prompt.shape[1] :].tolist()


def test_a_prompt_with_mask_and_stop_tokens_is_just_a_prompt(policy):
    special = [policy.mask_id, policy.stop_ids[0], policy.mask_id]
    requests = [Request([5, *special]), Request([5, 6, 7, 8, *special])]
    decoding = Decoding(8, temperature=0)
    actual = Engine(policy).generate(requests, decoding)
    assert_same(actual, plain_sample(policy, requests, decoding))
    assert [len(trajectory.token_ids) for trajectory in actual] == [8, 9]
