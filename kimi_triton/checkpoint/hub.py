"""Finds the folder that MODEL names, downloading it from the Hugging Face hub if need be."""

from pathlib import Path

from kimi_triton.errors import StartupError

# Configs, tokenizers and chat templates. Code and pickles are never fetched.
SMALL_FILES = ["*.json", "*.jinja", "*.model", "merges.txt"]


def resolve_model(model: str, weights: bool) -> Path:
    """Without `weights`, fetch only the small files: enough to refuse a model before the long download."""
    folder = Path(model).expanduser()
    if model and folder.is_dir():
        return folder
    if folder.is_file():
        raise StartupError(f"{model} is a file: give the folder that holds config.json.")

    import huggingface_hub  # slow to import, and not needed for a folder

    try:
        patterns = [*SMALL_FILES, "*.safetensors"] if weights else SMALL_FILES
        return Path(
            huggingface_hub.snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"])
        )
    except huggingface_hub.errors.HFValidationError:
        raise StartupError(f"There is no folder {model!r}, and it is not a hub id.") from None
    except Exception as error:  # the hub passes on the errors of whichever transport it uses
        cause = " ".join(str(error).split()).split(". ")[0].rstrip(".") or type(error).__name__
        raise StartupError(
            f"There is no folder {model!r}, and the hub did not supply it: {cause}."
        ) from error
