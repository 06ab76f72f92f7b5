"""Loads a checkpoint as a policy, with no remote code and no conversion step."""

from __future__ import annotations

import copy
import pickle
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, GenerationConfig

from lit_difrl.errors import UserError
from lit_difrl.policy import probe
from lit_difrl.policy.architecture import Architecture, Unsupported, logit_rule, trace
from lit_difrl.policy.attention import IMPLEMENTATION
from lit_difrl.policy.config import Drafter, PolicyConfig
from lit_difrl.policy.drafter import DraftNetwork, digest
from lit_difrl.policy.hub import first_line, quiet
from lit_difrl.policy.inspection import ModelInfo, inspect_model
from lit_difrl.policy.layout import Layout, read_tensors
from lit_difrl.policy.lora import Adapter
from lit_difrl.policy.model import Policy, whole_shape
from lit_difrl.policy.own_forward import OwnForward
from lit_difrl.policy.tokens import find_mask_id, find_stop_ids, load_tokenizer, name_mask_token


def load_policy(config: PolicyConfig, dtype: torch.dtype = torch.float32) -> Policy:
    """The policy on the CPU, in eval mode. It is the same on every rank, whatever the seed."""
    info = inspect_model(config.name, config.revision)
    try:
        return _load_student(info, config, dtype)
    except Unsupported as obstacle:
        raise info.refusal(obstacle) from obstacle


def as_itself(config: PolicyConfig) -> PolicyConfig:
    """An autoregressive model has never seen a mask, so it stays one unless `config` converts."""
    converts = config.block_size not in (None, 1) or config.shift is False
    if inspect_model(config.name, config.revision).autoregressive and not converts:
        return replace(config, block_size=1, shift=True)
    return config


def load_teacher(name: str, dtype: torch.dtype) -> Policy:
    """As a student where it can be one, since packed sequences are faster, and else as it is."""
    info = inspect_model(name, as_teacher=True)
    if not info.obstacle:
        with suppress(Unsupported):  # of a drafter, `info` names the model that it is for
            config = PolicyConfig(info.name, revision=info.revision)
            return _load_student(replace(info, drafter=None), config, dtype)
    with quiet(), torch.random.fork_rng(devices=[]):
        tokenizer, model = load_tokenizer(info, None), _load_model(info, dtype)
        try:
            with probe.probing():
                expected = probe.stock_logits(model, probe.probe_tokens(model))
                teacher = OwnForward(
                    model,
                    tokenizer,
                    architecture=Architecture({}, 0, 0, 0, logit_rule(model)),
                    source=info.name,
                    block_size=1,
                    shift=True,
                    mask_id=expected.shape[1],
                    stop_ids=(),
                    context=info.context,
                    autoregressive=True,
                )
                probe.require_same_logits(teacher)
                probe.require_causal(model, expected)
        except Unsupported as obstacle:
            raise UserError(f"{info.name} is not supported as a teacher: {obstacle}.") from obstacle
    return teacher


def _load_student(info: ModelInfo, config: PolicyConfig, dtype: torch.dtype) -> Policy:
    block_size, shift = info.grid(config)
    drafter = info.drafter.config if info.drafter else config.drafter
    with quiet(), torch.random.fork_rng(devices=[]):
        tokenizer = load_tokenizer(info, config.chat_template)
        # fp16 would lose some of the bits by which a drafter knows its source.
        model = _load_model(info, torch.float32 if drafter and dtype == torch.float16 else dtype)
        with probe.probing():
            probe.require_plain_layers(model)
            architecture = trace(model, info.context)
        model.config._attn_implementation = IMPLEMENTATION
        stop_ids = find_stop_ids(tokenizer, model.generation_config)
        mask_id = find_mask_id(info, tokenizer, stop_ids, config.mask_token_id)
        is_new, rows = mask_id is None, info.config.vocab_size
        if mask_id is None:
            if len(tokenizer) > rows:
                raise UserError(
                    f"The tokenizer of {info.name} has {len(tokenizer)} tokens, but the model "
                    f"embeds only {rows}. Use the tokenizer that it was trained with."
                )
            mask_id = rows if drafter else len(tokenizer)
        policy = Policy(
            model,
            tokenizer,
            architecture=architecture,
            source=info.name,
            block_size=block_size,
            shift=shift,
            mask_id=mask_id,
            stop_ids=stop_ids,
            context=info.context,
            autoregressive=info.autoregressive,
            layout=Layout.read(info) if info.family.keeps_layout else None,
            respelled=info.respelled,
        )
        with probe.probing(), probe.in_fp32(policy):
            probe.require_same_logits(policy)
        if not drafter:
            if is_new:
                _start_at_mean(policy)
            name_mask_token(tokenizer, mask_id)
        if config.gradient_checkpointing:
            checkpoint_activations(model)
        policy.adapter = Adapter(model, config.lora, mask_id) if config.lora else None
        policy.drafter = _load_drafter(model, info, drafter) if drafter else None
    return policy.to(dtype).eval()


def _load_drafter(model: Any, info: ModelInfo, config: Drafter) -> DraftNetwork:
    drafter, saved = DraftNetwork(model, config, digest(model), info.revision), info.drafter
    if saved is None:
        return drafter
    if saved.source_digest != drafter.source_digest:
        raise UserError(
            f"The drafter {saved.name} was trained for another model: {info.name} does not have "
            "the weights that its source had. Set `source` in its config.json to that model, or "
            "train a new drafter."
        )
    weights = saved.weights()
    require_same_shapes(saved.name, drafter.parameters(), weights)
    model.load_state_dict(weights, strict=False)
    return drafter


def checkpoint_activations(model: Any) -> None:
    """Recompute each layer's activations in the backward pass."""
    # Deprecated, but the one name that every transformers 5 has.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()  # only the reentrant kind needs that hook


def _require_matching_tensors(
    owner: str, missing: Iterable[str], unexpected: Iterable[str], misshapen: Iterable[str]
) -> None:
    """Refuse weights that would leave part of a model random, or that it would ignore."""
    kinds = {"missing": missing, "unexpected": unexpected, "of the wrong shape": misshapen}
    problems = [
        f"{len(names)} {kind} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        for kind, found in kinds.items()
        if (names := sorted(found))
    ]
    if problems:
        raise UserError(
            f"The tensors of {owner} do not match the model's config: {'; '.join(problems)}. "
            "Check that both come whole from the same model."
        )


def require_same_shapes(owner: str, own: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> None:
    misshapen = [name for name in own.keys() & given if given[name].shape != whole_shape(own[name])]
    _require_matching_tensors(owner, own.keys() - given, given.keys() - own, misshapen)


def _load_model(info: ModelInfo, dtype: torch.dtype) -> Any:
    """The stock model, as transformers runs it."""
    options = {
        "config": copy.deepcopy(info.config),
        "dtype": dtype,
        "ignore_mismatched_sizes": True,  # so that they are reported below, with the rest
        "output_loading_info": True,
    }
    try:
        if info.family.renamed:
            stock: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(info.config)]
            loaded = stock.from_pretrained(None, state_dict=read_tensors(info), **options)
            with suppress(OSError):  # it has none
                generation = GenerationConfig.from_pretrained(
                    info.name, revision=info.revision or "main"
                )
                loaded[0].generation_config = generation
        else:
            loaded = AutoModelForCausalLM.from_pretrained(
                info.name, revision=info.revision, trust_remote_code=False, **options
            )
    except (OSError, ValueError, SafetensorError, pickle.UnpicklingError) as error:
        raise UserError(
            f"Cannot read the weights of {info.name}, so copy or download them again: "
            f"{first_line(error)}"
        ) from error
    model, report = loaded
    misshapen = [name for name, *_ in report["mismatched_keys"]]
    _require_matching_tensors(
        info.name, report["missing_keys"], report["unexpected_keys"], misshapen
    )
    # transformers leaves a head untied if the files hold one that differs from the embedding.
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    model.config.tie_word_embeddings = len({id(getattr(end, "weight", end)) for end in ends}) == 1
    return model


@torch.no_grad()
def _start_at_mean(policy: Policy) -> None:
    """Set the new token's rows to the mean of all before them, adding a row if none is spare."""
    model, mask_id = policy.model, policy.mask_id
    embedding, head = model.get_input_embeddings(), policy.head
    tied = head.weight is embedding.weight
    for layer in (embedding,) if tied else (embedding, head):
        # Summed in fp64, so that the number of threads cannot change the result.
        total = sum(rows.double().sum(0) for rows in layer.weight[:mask_id].split(4096))
        if mask_id == len(layer.weight):
            layer.weight = nn.Parameter(nn.functional.pad(layer.weight, (0, 0, 0, 1)))
        layer.weight[mask_id] = total / mask_id
    if tied:
        head.weight = embedding.weight
    rows = len(embedding.weight)
    model.config.vocab_size = model.vocab_size = model.base_model.vocab_size = rows
    embedding.num_embeddings = head.out_features = policy.vocab_size = rows
