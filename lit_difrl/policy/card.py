"""The model card of a saved policy."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import hf_hub_download
from huggingface_hub.repocard import metadata_load

from lit_difrl.display.text import printable
from lit_difrl.policy.custom_generate import DEFAULTS
from lit_difrl.policy.model import Policy

SavedScores = Sequence[Mapping[str, Any]]
"""One for each set and decoding, as best.json holds them."""

_DIFFUSION = """\
# A block-diffusion language model

**Warning: this model needs block-diffusion decoding.** In `transformers`, load it with
`trust_remote_code=True`, which runs `custom_generate/generate.py`. Without that, `generate` stops
with an error. Any other left-to-right decoder or scorer gives wrong results, and no error."""
_SDAR = """\
# A block-diffusion language model

**Warning: this model needs block-diffusion decoding.** It is in SDAR's layout, for SGLang, LMDeploy
and JetEngine; `transformers` cannot run it. None of them reads the block size or the mask token
from `config.json`, so check both against the table below."""
_PUBLISHED = """\
# A diffusion language model

**Warning: this model needs diffusion decoding.** It is in the layout of {family}, so that family's
own code loads and decodes it as it does the model that this was made from."""
_AUTOREGRESSIVE = """\
# A language model

With blocks of one token and a shift, this is an ordinary autoregressive model."""
_DRAFTER = """\
# A drafter

It guesses its model's next tokens, and the model checks them, so the responses are the model's own
and take fewer forwards. This folder holds the drafter alone."""
_PEFT = """\
**Warning: do not merge these adapters, or generate with them switched on.** They belong on the
drafted rows alone, as SGLang's UNO decoding applies them:

```bash
python -m sglang.launch_server --model-path {source} --speculative-algorithm UNO \\
    --uno-lora-path {name} --speculative-num-draft-tokens {width}
```"""
_TRANSFORMERS = """\
```python
from transformers import AutoModelForCausalLM, AutoTokenizer

name = {name!r}  # the model's folder or Hub id
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name{trust})
chat = [{{"role": "user", "content": "What is 12 times 7?"}}]
inputs = tokenizer.apply_chat_template(
    chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens=64, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""
_COMMAND = """\
With lit-difrl:

```bash
lit-difrl generate {name} "What is 12 times 7?" --max_new_tokens 64 --temperature 0
```"""
_FIGURES = {
    "accuracy": "{:.1%}",
    "standard_error": "{:.1%}",
    "samples": "{:.0f}",
    "tokens_per_round": "{:.2f}",
    "tokens_per_forward": "{:.2f}",
}


def model_card(policy: Policy, format: str, scores: SavedScores, name: str) -> str:
    """`name` is what its code calls the model: a Hub id, or `.` for the folder itself."""
    origin = _origin(policy.source, exactly=policy.drafter is not None)
    source = origin.get("base_model") or origin["source_folder"]
    licence = origin.get("license_name") or origin.get("license")
    terms = f"whose licence is {_code(licence)}" if licence else "whose licence was not found"
    metadata: dict[str, Any] = {"pipeline_tag": "text-generation", "tags": ["lit-difrl"], **origin}
    usage = [_COMMAND.format(name=_word(name))]
    settings: dict[str, Any] = {}
    if policy.drafter is not None:
        opening, config = _DRAFTER, policy.drafter.config
        metadata["tags"].append("speculative-decoding")
        settings = {"tokens drafted": config.tokens, "noise": config.noise, "rank": config.rank}
        settings["Markov head's width"] = config.markov_width
        if format == "peft":
            metadata["library_name"] = "peft"
            words = {"source": _word(source), "name": _word(name)}
            usage = [_PEFT.format(**words, width=config.tokens + 1)]
    else:
        diffusion = not policy.is_causal()
        opening = _SDAR if format == "sdar" else _DIFFUSION if diffusion else _AUTOREGRESSIVE
        if policy.layout:
            opening = _PUBLISHED.format(family=_code(policy.layout.config["model_type"]))
        elif format == "transformers":
            metadata["library_name"] = "transformers"
            trust = ", trust_remote_code=True" * diffusion
            usage.insert(0, _TRANSFORMERS.format(name=name, trust=trust))
        start = "the prompt's end" if policy.full_attention else "position 0"
        settings = {
            f"block size, counted from {start}": policy.block_size,
            "shift (a token is predicted from the position before it)": str(policy.shift).lower(),
            "mask token id": policy.mask_id,
        }
        if diffusion:
            metadata["tags"].append("block-diffusion")
            settings["default unmasking"] = "{unmasking}, threshold {threshold}".format(**DEFAULTS)
    settings["stop token ids"] = ", ".join(map(str, policy.stop_ids))
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        opening,
        f"It was made from {_code(source)}, {terms}. That model's terms apply.",
        "## Use",
        *usage,
        "## Decoding",
        _table(["Setting", "Value"], list(settings.items())),
        *(["## Scores", _scores(scores)] if scores else []),
    ]
    return "\n\n".join(parts) + "\n"


def _origin(source: str, exactly: bool) -> dict[str, str]:
    """The source's name and licence, as a card's metadata. A folder's path is left out.

    A step on the way, such as best/, is skipped unless the model needs `exactly` those weights.
    """
    on_hub = not Path(source).exists() and source.count("/") == 1
    card = _hub_metadata(source) if on_hub else _metadata(Path(source, "README.md"))
    origin = {"base_model": source} if on_hub else {"source_folder": Path(source).resolve().name}
    if not (on_hub or exactly) and "lit-difrl" in str(card.get("tags")):
        origin = {k: str(card[k]) for k in ("base_model", "source_folder") if k in card} or origin
        if "base_model" in origin and "license" not in card:
            card = _hub_metadata(origin["base_model"])
    licence = {k: v for k in ("license", "license_name") if isinstance(v := card.get(k), str)}
    if str(link := card.get("license_link")).startswith("https://"):  # or it is a file of theirs
        licence["license_link"] = str(link)
    return origin | licence


@cache
def _hub_metadata(name: str) -> dict[str, Any]:
    try:
        return _metadata(Path(hf_hub_download(name, "README.md")))
    except Exception:  # no network error is worth a model that is not saved
        return {}


def _metadata(card: Path) -> dict[str, Any]:
    try:
        return metadata_load(card) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}


def _scores(scores: SavedScores) -> str:
    figures = [name for name in _FIGURES if any(name in score for score in scores)]
    rows = [
        [
            _code(score["set"]),
            *(_FIGURES[name].format(score[name]) if name in score else "" for name in figures),
            _code(", ".join(f"{k} {v}" for k, v in score["settings"].items() if v is not None)),
        ]
        for score in scores
    ]
    header = ["Set", *(name.replace("_", " ").capitalize() for name in figures), "Decoding"]
    note = "Measured by lit-difrl during training, on sets that may also have picked this model."
    return f"{note}\n\n{_table(header, rows)}"


def _table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def _line(text: str) -> str:
    """With whatever would end a code span, a table's cell or a line spelled out."""
    return re.sub(r"[`|\n]", lambda found: f"\\x{ord(found[0]):02x}", printable(str(text)))


def _code(text: str) -> str:
    return f"`{_line(text) or ' '}`"


def _word(text: str) -> str:
    return shlex.quote(_line(text))
