"""Gives a model in memory a folder, which checkpoints, drafters and other ranks can name."""

import hashlib
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import cached_assets_path

from lit_difrl.errors import require
from lit_difrl.policy.hub import quiet


def store_model(model: Any, tokenizer: Any) -> Path:
    """In Hugging Face's cache, named by its content: so a rerun resumes, and adds no copy."""
    require(
        "PolicyConfig.from_model",
        (hasattr(model, "generate"), "model must be a causal model of transformers"),
        (hasattr(tokenizer, "apply_chat_template"), "tokenizer must be one of transformers"),
    )
    root, digest = cached_assets_path("lit-difrl", "models", "from-memory"), hashlib.sha256()
    with TemporaryDirectory(dir=root) as scratch, quiet():
        draft = Path(scratch) / "model"
        model.save_pretrained(draft)
        tokenizer.save_pretrained(draft)
        for path in sorted(filter(Path.is_file, draft.rglob("*"))):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        folder = root / digest.hexdigest()[:16]
        with suppress(OSError):  # an earlier run, or another rank, has put it there
            draft.rename(folder)
    return folder
