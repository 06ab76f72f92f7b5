import json
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import pytest
import torch
from lm_eval import simple_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM

from lit_difrl.cli import generate
from lit_difrl.errors import UserError
from lit_difrl.policy import PolicyConfig, load_policy, save_policy
from lit_difrl.sampling import Decoding, Request
from lit_difrl.sampling.generation import load
from lit_difrl.serving.likelihood import log_likelihoods
from lit_difrl.serving.lm_eval import LitDifrlLM
from tests.tiny import tiny_drafter

pytestmark = pytest.mark.filterwarnings("ignore:.*lose their start")

ROWS = Path(__file__).parents[2] / "data/samples/gsm8k.jsonl"
QUESTIONS = [json.loads(line)["question"] for line in ROWS.read_text().splitlines()]
PAIRS = [
    ("The sky is", " blue"),
    ("The sky is", " green, é"),
    ("The sky is ", "x"),
    ("", "No context"),
    (QUESTIONS[0], " 18"),
]


@pytest.fixture(scope="module")
def models(folders, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, shift in ("diffusion", False), ("shifted", True):
        save_policy(load_policy(PolicyConfig(str(folders["qwen3"]), 4, shift)), root / name)
    tiny_drafter(root / "drafted", folders["qwen3"])
    return folders | {name: root / name for name in ("diffusion", "shifted", "drafted")}


def requests(*arguments):
    return [Instance("generate_until", {}, args, index) for index, args in enumerate(arguments)]


def test_a_task_gets_the_responses_of_generate(models, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it reports the download
    task = {
        "task": "local_gsm8k",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(ROWS)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["q"], "do_sample": False, "max_gen_toks": 30},
        "metric_list": [{"metric": "exact_match"}],
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task))
    results = simple_evaluate(
        "lit-difrl",
        f"pretrained={models['diffusion']},threshold=0.02",
        ["local_gsm8k"],
        task_manager=TaskManager(include_path=tmp_path, include_defaults=False),
        apply_chat_template=True,
        system_instruction="Be brief.",
        gen_kwargs="do_sample=true,temperature=0.7",
        torch_random_seed=7,
        bootstrap_iters=0,
    )
    theirs = [sample["resps"][0][0] for sample in results["samples"]["local_gsm8k"]]
    capsys.readouterr()

    options = "--json --seed 7 --temperature 0.7 --threshold 0.02 --max_new_tokens 30 --stop q"
    generate.main([str(models["diffusion"]), *QUESTIONS, "--system", "Be brief.", *options.split()])
    assert theirs == [json.loads(line)["text"] for line in capsys.readouterr().out.splitlines()]
    assert len(set(theirs)) == len(QUESTIONS)


def test_the_module_runs_as_lm_evals_command():
    command = [sys.executable, "-m", "lit_difrl.serving.lm_eval", "run", "--help"]
    assert "--model_args" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("name", ["llama", "drafted", "shifted"])
def test_each_request_has_its_own_settings(models, name):
    lm = get_model("lit-difrl").create_from_arg_string(f"pretrained={models[name]},top_k=9,seed=3")
    chat = lm.apply_chat_template([{"role": "user", "content": "Hi"}])
    cases = [
        ({"do_sample": False, "temperature": 0.5, "num_beams": 1}, {"temperature": 0}),
        ({"do_sample": True}, {}),
        ({"do_sample": True}, {}),
        (
            {"temperature": 2, "top_p": 0.6, "top_k": 0},
            {"temperature": 2, "top_p": 0.6, "top_k": None},
        ),
        ({"until": list("abcdef"), "stop": "g"}, {"temperature": 0, "stop": list("abcdefg")}),
    ]
    texts = lm.generate_until(requests(*((chat, {"max_gen_toks": 20} | x) for x, _ in cases)))

    model = load(models[name])
    for index, (_, decoding) in enumerate(cases):
        decoding = {"top_k": 9, "max_new_tokens": 20} | decoding
        assert texts[index] == model.generate(["Hi"] * 5, seed=3, **decoding)[index].text
    assert texts[1] != texts[2]


def test_thinking_is_cut_off_and_not_searched_for_a_stop(models):
    def answer(until, **settings):
        lm = LitDifrlLM(models["llama"], **settings)
        return lm.generate_until(requests(("Hi", {"until": until, "max_gen_toks": 40})))[0]

    whole = answer([])
    end = next(x for x in whole[1:] if x.isalnum() and x != whole[0])
    assert answer([whole[0]]) == ""
    after = whole.split(end)[-1].lstrip().split(whole[0])[0]
    assert answer([whole[0]], think_end_token=end) == after


def test_the_chat_template_takes_variables_and_a_begun_answer(models):
    lm, other = LitDifrlLM(models["llama"], enable_thinking=False), LitDifrlLM(models["llama"])
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well"}]
    assert lm.apply_chat_template(turns, add_generation_prompt=False).endswith("assistant\nWell")
    assert lm.tokenizer_name != other.tokenizer_name
    lm.tokenizer.chat_template = "{{ enable_thinking }}"
    assert lm.apply_chat_template(turns) == "False"


@pytest.mark.parametrize("name", ["qwen3", "qwen2", "llama", "drafted"])
def test_an_autoregressive_model_equals_the_hf_model(models, name):
    source = models["qwen3" if name == "drafted" else name]
    ours = LitDifrlLM(models[name], max_length=32, prefill_tokens=64)
    theirs = HFLM(str(source), device="cpu", dtype="float32", max_length=32)
    prompt_ids = ours.tok_encode("The sky is")
    decoding = Decoding(max_new_tokens=3, temperature=0)
    greedy = ours.engine.generate([Request(prompt_ids)], decoding)[0].token_ids

    def results(lm):
        scores = lm.loglikelihood(requests(*PAIRS))
        scores += lm._loglikelihood_tokens([(("", ""), prompt_ids, greedy)])
        rolling = lm.loglikelihood_rolling(requests(("Short",), (QUESTIONS[1],)))
        texts = lm.generate_until(requests((QUESTIONS[0], {"max_gen_toks": 6, "until": ["e"]})))
        return [score for score, _ in scores] + rolling, [flag for _, flag in scores], texts

    (scores, *rest), (expected, *expected_rest) = results(ours), results(theirs)
    assert scores == pytest.approx(expected, rel=2e-6, abs=2e-5)
    assert rest == expected_rest and rest[0][-1]


def test_a_drafter_scores_as_a_source_that_has_a_mask_token(models, tmp_path):
    save_policy(load_policy(PolicyConfig(str(models["qwen3"]), 1, True)), tmp_path / "saved")
    tiny_drafter(tmp_path / "drafted", tmp_path / "saved")
    saved, drafted = (
        [score for score, _ in LitDifrlLM(tmp_path / name).loglikelihood(requests(*PAIRS))]
        for name in ("saved", "drafted")
    )
    assert drafted == pytest.approx(saved, rel=2e-6, abs=2e-5)


def enumerated_bound(folder, policy, context, continuation):
    """Each block's log-likelihood, averaged over every order of revealing its tokens."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    tokens, size, total = context + continuation, policy.block_size, 0.0
    for start in range(len(context) // size * size, len(tokens), size):
        block = torch.arange(start + size) // size
        mask = (block[:, None] >= block)[None, None]
        orders = list(permutations(range(max(start, len(context)), min(start + size, len(tokens)))))
        for order in orders:
            for turn, position in enumerate(order):
                ids = torch.tensor(tokens + [policy.mask_id] * size)[: start + size]
                ids[list(order[turn:])] = policy.mask_id
                logits = model(ids[None], attention_mask=mask).logits[0, position - policy.shift]
                logits[policy.mask_id] = -torch.inf
                total += logits.log_softmax(0)[tokens[position]].item() / len(orders)
    return total


@pytest.mark.parametrize("name", ["diffusion", "shifted"])
@torch.no_grad()
def test_the_bound_is_the_mean_over_orders(models, name):
    lm = LitDifrlLM(models[name], draws=2000, seed=0)
    pairs = [("Hello", " wo"), ("Hello", " world"), ("Hello", "!")]
    scores = [score for score, _ in lm.loglikelihood(requests(*pairs))]
    expected = [enumerated_bound(models[name], lm.policy, *map(lm.tok_encode, x)) for x in pairs]
    assert scores == pytest.approx(expected, abs=0.2)
    assert scores[2] == pytest.approx(expected[2], abs=1e-4)  # one token has one order


@pytest.mark.parametrize("name", ["diffusion", "shifted"])
def test_is_greedy_is_decoding_from_the_left(models, name):
    engine, context = load(models[name]).engine, [5, 6, 7, 8, 9]
    decoding = Decoding(max_new_tokens=9, temperature=0, unmasking="sequential")
    tokens = engine.generate([Request(context)], decoding)[0].token_ids[:9]
    pairs = [(context, tokens), (context, [*tokens[:-1], tokens[-1] ^ 1])]
    assert [flag for _, flag in log_likelihoods(engine.policy, pairs, 1, 0, 64)] == [True, False]


def test_a_bound_depends_on_the_seed_and_on_no_other_request(models):
    lm = LitDifrlLM(models["diffusion"], seed=0, max_length=34)
    together = [score for score, _ in lm.loglikelihood(requests(*PAIRS))]
    assert [lm.loglikelihood(requests(x))[0][0] for x in PAIRS] == pytest.approx(together, rel=1e-5)
    cut = (QUESTIONS[0][-29:], " 18")  # 8 whole blocks
    assert lm.loglikelihood(requests(cut))[0][0] == pytest.approx(together[-1], rel=1e-5)
    lm.seed = 1
    assert lm.loglikelihood(requests(PAIRS[1]))[0][0] != pytest.approx(together[1], rel=1e-5)


def test_a_long_text_is_bounded_window_by_window(models):
    lm, text = LitDifrlLM(models["diffusion"], seed=0, max_length=9), "abcdefghij"
    windows = lm.loglikelihood(requests(("", "abcdefg"), ("cdefg", "hij")))
    expected = [sum(score for score, _ in windows), 0]
    assert lm.loglikelihood_rolling(requests((text,), ("",))) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"load_in_8bit": True}, "unknown model_args: load_in_8bit"),
        ({"dtype": "float16"}, "dtype must be"),
        ({"draws": 0}, "draws must be"),
        ({"seed": "x"}, "seed must be"),
        ({"batch_size": "many"}, "batch_size must be"),
        ({"max_length": 10**6}, "max_length must be"),
        ({"unmasking": "random"}, "unmasking must be one of"),
        ({"block_size": "x"}, "block_size must be"),
    ],
)
def test_bad_model_args_are_refused(models, settings, message):
    with pytest.raises(UserError, match=message):
        LitDifrlLM(models["diffusion"], **settings)


def test_bad_requests_are_refused_and_leave_nothing_queued(models):
    lm = LitDifrlLM(models["diffusion"], max_length=32, max_new_tokens=4, batch_size=2)
    assert lm.engine.config.max_active == 2
    for gen_kwargs, message in [
        ({"num_beams": 4}, "cannot honour the gen_kwargs num_beams"),
        ({"draft": "lookup"}, "speeds up autoregressive decoding"),
    ]:
        with pytest.raises(UserError, match=message):
            lm.generate_until(requests(("Hi", {}), ("Hi", gen_kwargs)))
        assert not lm.engine.busy
    with pytest.raises(UserError, match="no room"), pytest.warns(match="not 4 as in model_args"):
        lm.generate_until(requests(("Hi", {"max_gen_toks": 32})))
    with pytest.raises(UserError, match="from 1 to 31"):
        lm.loglikelihood(requests(("Hi", "x" * 32)))


def test_drafting_can_be_turned_off_by_name(models):
    lm = LitDifrlLM.create_from_arg_string(f"pretrained={models['drafted']},draft=none")
    assert lm._decoding({}).draft == "none"
