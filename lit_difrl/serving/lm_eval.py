"""The model `lit-difrl` for lm-evaluation-harness.

lm-eval discovers no plug-ins, so import this module first, or run it with lm-eval's own arguments:
`python -m lit_difrl.serving.lm_eval --model lit-difrl --model_args pretrained=MODEL --tasks ...`
"""

from __future__ import annotations

import os
import sys
import warnings
from dataclasses import fields
from functools import cached_property
from typing import Any

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from lit_difrl.bounds import Count, Limit
from lit_difrl.draws import key
from lit_difrl.errors import UserError, checked, require
from lit_difrl.policy import Policy
from lit_difrl.sampling import Decoding, EngineConfig, Request
from lit_difrl.sampling.generation import load
from lit_difrl.serving.likelihood import TokenPair, log_likelihoods, with_own_vocabulary

NAME = "lit-difrl"
_DECODING = [field.name for field in fields(Decoding)]
_ENGINE = [field.name for field in fields(EngineConfig) if field.name not in _DECODING]
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16}
_OFF = {"top_k": (0, -1), "num_beams": (1,), "repetition_penalty": (1,), "min_p": (0,)}
"""Values by which a task turns off a feature of transformers or vLLM."""
_PAIRS_AT_ONCE = 128


@register_model(NAME)
class LitDifrlLM(TemplateLM):
    """A block-diffusion, drafted or plain model, on our engine.

    Args:
        pretrained: A model's or drafter's folder, or a Hub id.
        revision: The Hub branch, tag or commit.
        shift: None: the model's.
        dtype: auto is bfloat16 on a GPU, and float32 elsewhere.
        device: None, or lm-eval's default of cuda:0, is a GPU if there is one.
        batch_size: The engine's `max_active`, unless it is auto or lm-eval's default of 1.
        max_batch_size: The engine's `max_active`, where `batch_size` does not give it.
        max_length: The most tokens in a context and its continuation. None: the model's context.
        seed: None: torch's, which lm-eval's `--seed` sets.
        draws: The maskings that a block-diffusion model's bound is averaged over.
        add_bos_token: None: as the tokenizer does.
        enable_thinking: That variable of the chat template.
        chat_template_args: Its other variables.
        think_end_token: Only the text after this is the response, and is searched for `until`.
        trust_remote_code: lm-eval passes it on from its own flag. No model's code is ever run.
        settings: Fields of `EngineConfig`, and of `Decoding` for the tasks that do not set them.
    """

    @checked(NAME)
    def __init__(
        self,
        pretrained: str | None = None,
        *,
        revision: str | None = None,
        shift: bool | None = None,
        dtype: str = "auto",
        device: str | None = None,
        batch_size: int | str = "auto",
        max_batch_size: Limit | None = None,
        max_length: Limit | None = None,
        seed: int | None = None,
        draws: Count = 16,
        add_bos_token: bool | None = None,
        enable_thinking: bool | None = None,
        chat_template_args: dict[str, Any] | None = None,
        think_end_token: str | None = None,
        trust_remote_code: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        unknown, batch = settings.keys() - {*_DECODING, *_ENGINE}, str(batch_size).split(":")[0]
        require(
            NAME,
            (pretrained is not None, "name the model with --model_args pretrained=MODEL"),
            (not unknown, f"unknown model_args: {', '.join(sorted(unknown))}"),
            (dtype in _DTYPES, f"dtype must be one of {', '.join(_DTYPES)}"),
            (batch == "auto" or batch.isdigit(), "batch_size must be auto or a whole number"),
            (os.environ.get("WORLD_SIZE", "1") == "1", "it runs in one process; use no launcher"),
        )
        resources = {name: settings.pop(name) for name in _ENGINE if name in settings}
        if (most := max_batch_size if batch in ("auto", "1") else int(batch)) is not None:
            resources.setdefault("max_active", most)
        self.engine = load(
            str(pretrained),
            settings.get("block_size"),
            shift,
            None if device == "cuda:0" else device,
            dtype=_DTYPES[dtype],
            revision=revision,
            engine=EngineConfig(**resources),
        ).engine
        self.policy = policy = self.engine.policy
        self.tokenizer: Any = policy.tokenizer
        self._device, self.revision, self.settings = policy.device, revision, settings
        self.seed, self.draws, self.add_bos_token = seed, draws, add_bos_token
        self.think_end_token, self.chat_options = think_end_token, dict(chat_template_args or {})
        if enable_thinking is not None:
            self.chat_options["enable_thinking"] = enable_thinking
        self.max_length = policy.context if max_length is None else max_length
        least = max(2, policy.block_size)
        if not least <= self.max_length <= policy.context:
            raise UserError(f"{NAME}: max_length must be between {least} and {policy.context}")
        self._decoding({})

    @property
    def eot_token_id(self) -> int:
        own = self.tokenizer.eos_token_id
        return self.policy.stop_ids[0] if own is None else own

    @property
    def prefix_token_id(self) -> int:
        own = self.tokenizer.bos_token_id
        return self.eot_token_id if own is None else own

    @property
    def tokenizer_name(self) -> str:
        """Names lm-eval's cache of prompts, so it has all that shapes them."""
        template = key(str(self.tokenizer.chat_template), str(self.chat_options))
        return f"{self.policy.source.replace('/', '__')}-{template:x}"

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = self.add_bos_token is not False and not has_bos
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self.chat_options,
        )

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        texts = [""] * len(requests)
        left: dict[int, tuple[int, list[str]]] = {}
        try:
            for index, (context, gen_kwargs) in enumerate(request.args for request in requests):
                decoding = self._decoding(gen_kwargs)
                until = decoding.stop
                if self.think_end_token:
                    decoding.stop = []
                room = self._window(decoding.block_size) - decoding.max_new_tokens
                prompt_ids = _last(self.tok_encode(context), room)
                request = Request(prompt_ids, key(self._seed, index, "generate"), None, decoding)
                left[self.engine.add(request)] = index, until
            with tqdm(total=len(requests), desc="Generating", disable=disable_tqdm) as progress:
                while left:
                    for id, trajectory in self.engine.step().items():
                        index, until = left.pop(id)
                        text = postprocess_generated_text(
                            trajectory.text, until, self.think_end_token
                        )
                        self.cache_hook.add_partial("generate_until", requests[index].args, text)
                        texts[index] = text
                        progress.update()
        finally:
            self.engine.abort(*left)
            self.engine.release()  # log-likelihoods may need the memory next
        return texts

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        totals, span = [], self._scored_window - 1
        for request in tqdm(requests, desc="Scoring texts", disable=disable_tqdm):
            tokens = self.tok_encode(request.args[0])
            windows = get_rolling_token_windows(tokens, self.prefix_token_id, span, 1)
            scores = self._score([make_disjoint_window(window) for window in windows], greedy=False)
            totals.append(float(sum(score for score, _ in scores)))
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, totals[-1])
        return totals

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[tuple[str, str], list[int], list[int]]],
        disable_tqdm: bool = False,
    ) -> list[tuple[float, bool]]:
        window, pairs = self._scored_window, []
        results: list[tuple[float, bool]] = []
        for texts, context, continuation in requests:
            if not (context and 0 < len(continuation) < window):
                raise UserError(
                    f"{NAME}: the continuation {texts[1]!r:.60} has {len(continuation)} tokens "
                    f"after {len(context)}. It needs from 1 to {window - 1}, after at least 1"
                )
            pairs.append((_last(context, window - len(continuation)), continuation))
        with tqdm(total=len(pairs), desc="Scoring continuations", disable=disable_tqdm) as progress:
            for start in range(0, len(pairs), _PAIRS_AT_ONCE):
                for result in self._score(pairs[start : start + _PAIRS_AT_ONCE]):
                    self.cache_hook.add_partial("loglikelihood", requests[len(results)][0], result)
                    results.append(result)
                    progress.update()
        return results

    def _score(self, pairs: list[TokenPair], greedy: bool = True) -> list[tuple[float, bool]]:
        tokens = self.engine.config.prefill_tokens
        return log_likelihoods(self._scorer, pairs, self.draws, self._seed, tokens, greedy)

    @cached_property
    def _scorer(self) -> Policy:
        return with_own_vocabulary(self.policy, self.revision)

    @property
    def _seed(self) -> int:
        return torch.initial_seed() if self.seed is None else self.seed

    def _window(self, block_size: int | None = None) -> int:
        """The tokens in the whole blocks of `max_length`."""
        return self.max_length - self.max_length % (block_size or self.policy.block_size)

    @property
    def _scored_window(self) -> int:
        """An autoregressive model predicts one token more than it reads."""
        return self._window() + self.policy.is_causal()

    def _decoding(self, gen_kwargs: dict[str, Any]) -> Decoding:
        """A task's settings over those of `model_args`. Greedy unless one of them says not."""
        given = dict(self.settings)
        longest = given.pop("max_new_tokens", Decoding.max_new_tokens)
        given |= gen_kwargs
        if given.get("do_sample"):
            given.setdefault("temperature", 1.0)
        chosen: dict[str, Any] = {"temperature": 0.0, **normalize_gen_kwargs(given, longest)}
        del chosen["do_sample"]
        chosen["max_new_tokens"] = chosen.pop("max_gen_toks")
        stop = chosen.get("stop") or []
        stop = [*chosen.pop("until"), *(stop if isinstance(stop, list) else [stop])]
        chosen["stop"] = [text for text in stop if text]
        if "draft" in chosen and chosen["draft"] is None:
            chosen["draft"] = "none"  # lm-eval reads the word as Python's None
        chosen = {name: x for name, x in chosen.items() if x not in _OFF.get(name, ())}
        if unknown := sorted(chosen.keys() - set(_DECODING)):
            raise UserError(
                f"{NAME} cannot honour the gen_kwargs {', '.join(unknown)}. It takes until, "
                f"max_gen_toks, do_sample, {', '.join(_DECODING)}."
            )
        for name, value in self.settings.items():
            if name != "stop" and value not in (None, chosen.get(name, value)):
                warnings.warn(
                    f"{name} is {chosen[name]} for this task, not {value} as in model_args. "
                    "Use --gen_kwargs to override a task's settings.",
                    stacklevel=1,
                )
        decoding = Decoding(**chosen)
        decoding.check(NAME, self.policy.block_size)
        return decoding


def _last(tokens: list[int], room: int) -> list[int]:
    if room < 1:
        raise UserError(f"{NAME}: max_gen_toks leaves no room for a prompt within max_length")
    if len(tokens) > room:
        warnings.warn(f"{NAME}: contexts too long for max_length lose their start", stacklevel=1)
    return tokens[-room:]


if __name__ == "__main__":
    try:
        cli_evaluate()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
