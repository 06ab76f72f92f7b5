"""A drafter's folder: its own few tensors, and a config that names the model that it is for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from lit_difrl.errors import UserError
from lit_difrl.policy.config import Drafter
from lit_difrl.policy.hub import first_line

WEIGHTS = "drafter.safetensors"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class SavedDrafter:
    """What the config of a drafter's folder says."""

    name: str
    revision: str | None
    config: Drafter
    source: str
    source_revision: str | None
    source_digest: bytes
    chat_template: Any
    """The one that it was trained under."""

    @classmethod
    def read(cls, name: str, revision: str | None, entry: Mapping[str, Any]) -> SavedDrafter:
        try:
            if entry["format"] > FORMAT_VERSION:
                raise UserError(
                    f"it has format {entry['format']}, and this lit-difrl reads up to "
                    f"{FORMAT_VERSION}. Upgrade lit-difrl"
                )
            source = str(entry["source"]), entry["source_revision"]
            digest = bytes.fromhex(entry["source_digest"])
            config, template = Drafter(**entry["drafter"]), entry["chat_template"]
            return cls(name, revision, config, *source, digest, template)
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
            raise UserError(f"Cannot use the drafter's config.json in {name}: {cause}") from error

    def weights(self) -> dict[str, Tensor]:
        try:
            if Path(self.name).is_dir():
                weights = load_file(Path(self.name, WEIGHTS))
            else:
                weights = load_file(hf_hub_download(self.name, WEIGHTS, revision=self.revision))
        except (OSError, SafetensorError) as error:
            raise UserError(
                f"Cannot read the weights of {self.name}, so copy or download them again: "
                f"{first_line(error)}"
            ) from error
        # Attention gives an unseen row a weight of 0, which does not undo a NaN.
        if not all(weight.isfinite().all() for weight in weights.values()):
            raise UserError(f"The drafter {self.name} has weights that are not finite.")
        return weights


def config_entry(
    config: Drafter, source: str, revision: str | None, digest: bytes, chat_template: Any
) -> dict[str, Any]:
    """What `SavedDrafter.read` takes."""
    return {
        "format": FORMAT_VERSION,
        "drafter": asdict(config),
        "source": str(Path(source).resolve()) if Path(source).is_dir() else source,
        "source_revision": revision,
        "source_digest": digest.hex(),
        "chat_template": chat_template,
    }
