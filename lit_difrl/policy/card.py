"""The model card of a saved policy."""

from pathlib import Path

from lit_difrl.policy.model import Policy

_CARD = """\
---
library_name: transformers
pipeline_tag: text-generation
tags: [lit-difrl{tags}]
{base_model}---

# {title}

{notice}

```bash
lit-difrl generate THIS_FOLDER "What is 12 times 7?"
```

| Setting | Value |
|---|---|
| block size, counted from position 0 | {policy.block_size} |
| shift (a token is predicted from the position before it) | {shift} |
| mask token id | {policy.mask_id} |
| stop token ids | {stop_ids} |
"""
_DRAFTER_CARD = """\
---
pipeline_tag: text-generation
tags: [lit-difrl, speculative-decoding]
{base_model}---

# A drafter for {name}

It guesses the model's next tokens, and the model checks them, so the responses are the model's
own and take fewer forwards. This folder holds the drafter alone; `config.json` names the model.

```bash
lit-difrl generate THIS_FOLDER "Why is the sky blue?"
lit-difrl compare THIS_FOLDER
```
"""
_NEEDS_DIFFUSION = (
    "**Warning: this model needs block-diffusion decoding.** `transformers`' `generate`, and any\n"
    "other autoregressive decoder, will not give this model's output. Use lit-difrl:"
)
_STILL_AUTOREGRESSIVE = (
    "With blocks of one token and a shift, this is an ordinary autoregressive model, so\n"
    "`transformers`' `generate` works. So does lit-difrl:"
)


def _base_model(policy: Policy) -> str:
    from_hub = not Path(policy.source).exists() and policy.source.count("/") == 1
    return f"base_model: {policy.source}\n" * from_hub


def drafter_card(policy: Policy) -> str:
    return _DRAFTER_CARD.format(base_model=_base_model(policy), name=Path(policy.source).name)


def model_card(policy: Policy) -> str:
    diffusion = policy.block_size > 1 or not policy.shift
    return _CARD.format(
        policy=policy,
        tags=", block-diffusion" * diffusion,
        base_model=_base_model(policy),
        title="A block-diffusion language model" if diffusion else "A language model",
        notice=_NEEDS_DIFFUSION if diffusion else _STILL_AUTOREGRESSIVE,
        shift=str(policy.shift).lower(),
        stop_ids=", ".join(map(str, policy.stop_ids)),
    )
