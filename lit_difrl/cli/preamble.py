"""What `validate` and `test` say before they sample: what is scored, and how."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from shlex import quote

from lightning.pytorch import Trainer

from lit_difrl.callbacks.base import StepCallback
from lit_difrl.display.commands import short_path
from lit_difrl.display.numbers import count
from lit_difrl.display.tables import print_facts
from lit_difrl.module import DiffusionRL
from lit_difrl.policy import PolicyConfig, inspect_model
from lit_difrl.policy.inspection import FORMAT_KEY, ModelInfo
from lit_difrl.policy.tokens import load_tokenizer
from lit_difrl.runs import checkpoint_files
from lit_difrl.runs.files import BEST, FINAL, read_config
from lit_difrl.runs.folder import checkpoints
from lit_difrl.runs.trained import saved_config
from lit_difrl.sampling import Decoding

log = logging.getLogger(__name__)


class Preamble(StepCallback):
    """Speaks once the weights are loaded, since a checkpoint can bring its own block size.

    Args:
        checkpoint: The one that is scored. None: `model.policy.name` is.
        runs: The folders that the command line refers to, which may hold runs.
    """

    def __init__(self, checkpoint: Path | None, runs: Sequence[Path]) -> None:
        self._checkpoint, self._runs = checkpoint, runs

    def on_evaluation_start(self, trainer: Trainer, module: DiffusionRL, options: object) -> None:
        if not trainer.is_global_zero:
            return
        policy, data, name = module.policy, module.data, module.policy_config.name
        scored = short_path(self._checkpoint) if self._checkpoint else name
        blocks = f"blocks of {policy.block_size}, {'shifted' if policy.shift else 'not shifted'}"
        facts = {"Model": f"{scored}: {blocks if policy.drafter is None else 'with a drafter'}"}
        kind, sets = ("Test", data.test_sets) if trainer.testing else ("Validation", data.eval_sets)
        facts |= {f"{kind} set {s.name}": f"{count(len(s.rows), 'row')} {s.origin}" for s in sets}
        facts |= {f"Decoding {key}": _describe(how) for key, how in module.evaluation.items()}
        print_facts(facts)
        for warning in (*self._untrained(name), *self._differences(module)):
            log.warning("%s", warning)

    def _untrained(self, name: str) -> Iterator[str]:
        for run in () if self._checkpoint else dict.fromkeys(self._runs):
            models = [run / model for model in (BEST, FINAL) if (run / model).is_dir()]
            ways = [f"--model.policy.name {quote(short_path(model))}" for model in models[:1]]
            ways += [f"--ckpt_path {quote(short_path(run))}"] if checkpoints(run) else []
            if ways and _started_from(run, name):
                yield (
                    f"This scores the model that the run {short_path(run)} started from, and not "
                    f"one that it trained. For that, add {' or '.join(ways)}"
                )

    def _differences(self, module: DiffusionRL) -> Iterator[str]:
        policy, config = module.policy, module.policy_config
        info = inspect_model(config.name, config.revision)
        if (saved := self._saved(info)) is None:
            return
        block_size, shift = (1, True) if policy.drafter else info.grid(saved)
        compared = {
            "model.policy.block_size": (block_size, policy.block_size),
            "model.policy.shift": (shift, policy.shift),
        }
        for name, decoding in module.evaluation.items():
            size = decoding.block_size or block_size
            compared[f"model.evaluation.{name}.block_size"] = block_size, size
        for key, (was, now) in compared.items():
            if was != now:
                was_text, now_text = str(was).lower(), str(now).lower()
                yield (
                    f"The model was saved with {key.rpartition('.')[2]} {was_text}, and is decoded "
                    f"with {now_text}. To score it as it was saved, add --{key} {was_text}"
                )
        if config.chat_template != saved.chat_template:
            template = saved.chat_template or load_tokenizer(info, None).chat_template
            if template != policy.tokenizer.chat_template:
                yield (
                    "The model was saved with another chat template than it is prompted with. "
                    "Check model.policy.chat_template."
                )

    def _saved(self, info: ModelInfo) -> PolicyConfig | None:
        """None for a published model that has no grid of its own to depart from."""
        if (path := self._checkpoint) is None:
            gridless = info.family.autoregressive or info.family.full_attention
            known = FORMAT_KEY in info.written or (info.known_block_size and not gridless)
            return PolicyConfig(info.name) if known else None
        return saved_config(checkpoint_files.peek(path), path)


def _started_from(run: Path, name: str) -> bool:
    match read_config(run):
        case {"model": {"policy": {"name": str(start)}}}:
            return Path(start).expanduser().resolve() == Path(name).expanduser().resolve()
    return False


def _describe(decoding: Decoding) -> str:
    """The settings that always matter, and any other that is not at its default."""
    always = {"max_new_tokens", "temperature", "unmasking"}
    always |= {"threshold"} if decoding.unmasking == "dynamic" else set()
    usual = vars(Decoding())
    shown = {k: v for k, v in vars(decoding).items() if k in always or v != usual[k]}
    return ", ".join(f"{name} {value}" for name, value in shown.items())
