"""Writes a policy as a Hugging Face folder."""

from __future__ import annotations

import copy
import inspect
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from lit_difrl.errors import UserError
from lit_difrl.policy import custom_generate, drafter_folder, peft_folder, sdar
from lit_difrl.policy.card import SavedScores, model_card
from lit_difrl.policy.hub import first_line, quiet
from lit_difrl.policy.inspection import FORMAT_KEY, FORMAT_VERSION
from lit_difrl.policy.loading import require_same_shapes
from lit_difrl.policy.lora import source_parameters
from lit_difrl.policy.model import Policy

# transformers has no setting that forbids its own `generate`. It quotes a malformed
# `sequence_bias` in an error, though, and reads that only when it is about to decode.
_GUARD = (
    "set to this text on purpose. THIS IS A BLOCK-DIFFUSION MODEL, which left-to-right decoding "
    "gets wrong. Load it with trust_remote_code=True, or use lit-difrl"
)


def save_policy(
    policy: Policy,
    folder: str | os.PathLike[str],
    weights: Mapping[str, Tensor] | None = None,
    *,
    format: Literal["transformers", "sdar", "peft"] = "transformers",
    extra_files: Mapping[str, str] | None = None,
    scores: SavedScores = (),
    hub_id: str | None = None,
) -> None:
    """Write an ordinary, merged model; or, of a policy with a drafter, the drafter alone.

    A model saved there before is replaced once this is whole.

    Args:
        policy: The model.
        folder: A new or empty folder, or one that this function wrote.
        weights: What `policy.whole_weights` gives, for a policy whose own are sharded.
        format: `sdar` is the layout that SDAR's serving engines read, and `peft` a drafter as
            an adapter.
        extra_files: Text files, by name, that appear together with the model.
        scores: What the model card reports, as best.json holds them.
        hub_id: Where it will be published, for the card's code.
    """
    if format not in ("transformers", "sdar", "peft"):
        raise UserError(f"The format must be transformers, sdar or peft, not {format!r}.")
    tensors = _checked_tensors(policy, dict(policy.whole_weights() if weights is None else weights))
    if format != "transformers":
        (sdar if format == "sdar" else peft_folder).require_exportable(policy)
    texts = {"README.md": model_card(policy, format, scores, hub_id or "."), **(extra_files or {})}
    if policy.drafter is not None:
        return _save_drafter(policy, Path(folder), tensors, texts, format == "peft")
    generation = copy.deepcopy(policy.model.generation_config)
    generation.eos_token_id = list(policy.stop_ids)
    if isinstance(generation.sequence_bias, str):  # the guard of the folder that it came from
        generation.sequence_bias = None
    if format == "sdar":
        tensors = sdar.tensors(tensors)
        config, files = _config(policy, tensors) | sdar.config_entries(policy), dict(sdar.FILES)
    else:
        config, files = _config(policy, tensors), {}
        tensors = _as_published(policy, tensors)
        if policy.layout:
            files = dict(policy.layout.code)
        elif not policy.is_causal():
            generation.sequence_bias = _GUARD
            files["custom_generate/generate.py"] = inspect.getsource(custom_generate)
    own = policy.layout.generation if policy.layout else {}
    files |= {
        "config.json": _as_json(config),
        "generation_config.json": _as_json(own | json.loads(generation.to_json_string())),
        **texts,
    }
    with _replacing(Path(folder), files) as staging, quiet():
        save_torch_state_dict(tensors, staging, metadata={"format": "pt"})
        _save_tokenizer(policy.tokenizer, staging)


def _save_drafter(
    policy: Policy, folder: Path, tensors: dict[str, Tensor], texts: dict[str, str], as_peft: bool
) -> None:
    drafter = policy.drafter
    assert drafter is not None
    if folder.expanduser().resolve() == Path(policy.source).resolve():
        raise UserError(f"{folder} holds the drafter's source model. Choose a new folder.")
    source = policy.source, drafter.revision, drafter.source_digest
    entry = drafter_folder.config_entry(drafter.config, *source, policy.tokenizer.chat_template)
    own = {name: tensors[name] for name in drafter.parameters()}
    config = {} if as_peft else {"config.json": _as_json({FORMAT_KEY: entry})}
    with _replacing(folder, config | texts) as staging:
        if as_peft:
            peft_folder.write(policy, own, staging)
        else:
            save_file(own, staging / drafter_folder.WEIGHTS)


def _checked_tensors(policy: Policy, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if policy.model.config.tie_word_embeddings:
        head = next(name for name, layer in policy.model.named_modules() if layer is policy.head)
        weights.pop(f"{head}.weight", None)
    require_same_shapes("the model to save", source_parameters(policy.model), weights)
    return _apart(weights)


def _as_published(policy: Policy, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the buffers that a folder holds, and as the files name them: an expert at a time."""
    model = policy.model
    saved = model.state_dict().keys()
    tensors = tensors | {name: x.cpu() for name, x in model.named_buffers() if name in saved}
    tensors = _apart(revert_weight_conversion(model, tensors))
    return policy.layout.tensors(tensors) if policy.layout else tensors


def _apart(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Views of one buffer, such as DeepSpeed's parameters, are copied: safetensors refuses them."""
    return {
        name: x.detach().to("cpu", copy=x.untyped_storage().nbytes() != x.nbytes).contiguous()
        for name, x in tensors.items()
    }


def _config(policy: Policy, tensors: dict[str, Tensor]) -> dict[str, Any]:
    dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
    grid: dict[str, Any] = {"block_size": policy.block_size, "shift": policy.shift}
    if any(windows := [rule.window for rule in policy.architecture.rules]):
        grid["windows"] = windows  # for `custom_generate`
    ours = {"dtype": dtype, "torch_dtype": dtype, "mask_token_id": policy.mask_id}
    ours |= {FORMAT_KEY: {"format": FORMAT_VERSION, **grid}}  # type: ignore[dict-item]
    if policy.layout:
        return policy.layout.config | ours
    config = json.loads(policy.model.config.to_json_string())
    # The spellings of transformers 4, which would otherwise fall back silently to defaults.
    rope = config.get("rope_parameters") or {}
    if policy.model.config.model_type == "gemma3_text":
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    # Newer families with a rope for each kind of layer would misread the older keys.
    if policy.model.config.model_type in ("gemma3_text", "olmo3"):
        rope = rope.get("full_attention", rope)
    if "rope_theta" in rope:
        config["rope_theta"] = rope["rope_theta"]
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    return config | policy.respelled | ours | {"architectures": [type(policy.model).__name__]}


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save it in spellings that transformers 4, which serving engines still use, reads too."""
    tokenizer.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_text(encoding="utf-8"))
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    path.write_text(_as_json(config), encoding="utf-8")


def _as_json(config: dict[str, Any]) -> str:
    return json.dumps(config, indent=2, sort_keys=True) + "\n"


@contextmanager
def _replacing(folder: Path, texts: Mapping[str, str]) -> Iterator[Path]:
    """Yield an empty folder. If the block finishes, it gains `texts` and takes `folder`'s place."""
    target = folder.expanduser().resolve()
    staging, old = (target.parent / f".{target.name}.{suffix}" for suffix in ("partial", "old"))
    try:
        if old.is_dir() and not target.exists():  # the last save was killed between its renames
            old.rename(target)
        if target.exists() and not _is_replaceable(target):
            raise UserError(
                f"{folder} exists, and is not a model that lit-difrl saved. Choose a new folder."
            )
        for leftover in (staging, old):
            shutil.rmtree(leftover, ignore_errors=True)
        staging.mkdir(parents=True)
        yield staging
        for name, text in texts.items():
            (staging / name).parent.mkdir(exist_ok=True)
            (staging / name).write_text(text, encoding="utf-8")
        for shard in staging.glob("*.safetensors"):  # safetensors lets only their owner read them
            shutil.copymode(staging / "README.md", shard)
        for path in filter(Path.is_file, staging.rglob("*")):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if target.exists():
            target.rename(old)
        staging.rename(target)
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot save the model in {folder}: {first_line(error)}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        if old.is_dir() and not target.exists():
            old.rename(target)


def _is_replaceable(folder: Path) -> bool:
    try:
        return FORMAT_KEY in json.loads((folder / "config.json").read_text(encoding="utf-8"))
    except (OSError, ValueError, TypeError):
        return folder.is_dir() and not any(folder.iterdir())
