"""Uploads a saved folder to the Hugging Face Hub."""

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
        api.upload_folder(repo_id=repo, folder_path=folder, delete_patterns=_SUPERSEDED)
    except Exception as error:  # the Hub's client, its HTTP library and Xet each have their own
        raise UserError(
            f"Cannot push to {repo}: {first_line(error).rstrip('.')}. `hf auth whoami` shows who "
            f"is logged in. The export in {folder} is whole, and `hf upload` can send it."
        ) from error
    return str(address)
