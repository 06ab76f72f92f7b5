"""Uploads a saved folder to the Hugging Face Hub."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import HfApi

from lit_difrl.errors import UserError
from lit_difrl.policy.hub import first_line

# Left over from an earlier push, these would be loaded in place of the new files.
_SUPERSEDED = ["model*.safetensors", "model.safetensors.index.json", "custom_generate/generate.py"]


def push(folder: Path, repo: str, public: bool) -> str:
    """Upload to `repo`, which is made if it is new, and give its address."""
    api = HfApi()
    try:
        address = api.create_repo(repo, private=not public, exist_ok=True)
        if not (public or api.model_info(repo).private):  # `private` binds only a new one
            raise UserError("it exists and is public, so choose another or add --public")
        ours = _kinds(path.name for path in folder.iterdir())
        if others := _kinds(api.list_repo_files(repo)) - ours:
            raise UserError(f"it holds weights of another kind ({min(others)}), so choose another")
        api.upload_folder(repo_id=repo, folder_path=folder, delete_patterns=_SUPERSEDED)
    except Exception as error:  # the Hub's client, its HTTP library and Xet each have their own
        retry = ["hf", "upload", repo, str(folder), *["--private"] * (not public)]
        raise UserError(
            f"Cannot push to {repo}: {first_line(error).rstrip('.')}. `hf auth whoami` shows who "
            f"is logged in. The export in {folder} is whole, and `{shlex.join(retry)}` can send it."
        ) from error
    return str(address)


def _kinds(files: Iterable[str]) -> set[str]:
    found = (re.fullmatch(r"(model|drafter|adapter)[^/]*\.safetensors", name) for name in files)
    return {match[1] for match in found if match}
