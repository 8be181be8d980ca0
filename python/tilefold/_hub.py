"""Finds a model on disk or on the Hugging Face Hub."""

import os
import re
from pathlib import Path
from typing import Any, TypeAlias

from tilefold._native import Error

Source: TypeAlias = str | os.PathLike[str]

_MODEL_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".safetensors", ".gguf", ".json")


def locate(source: Source, filename: str | None = None, **download: Any) -> Path:
    """The path of `source`, which is downloaded if it is a model's name and no such path exists.

    `filename` picks one file of the folder or of the model. `download` goes to `snapshot_download`.
    """
    if (
        not isinstance(source, str)
        or os.path.lexists(source)
        or source.endswith(_FILE_SUFFIXES)
        or not _MODEL_NAME.fullmatch(source)
    ):
        return Path(source, filename or "")
    try:
        import huggingface_hub
    except ImportError:
        raise Error(
            f"{source!r} is not a file or a folder. "
            "To download a model by name: pip install huggingface_hub"
        ) from None

    # Folders often hold the same weights again in another layout.
    patterns = {"allow_patterns": ["*.safetensors", "*.json"], "ignore_patterns": ["*/*"]}
    if filename is not None:
        parts = re.sub(r"-\d{5}-of-(\d{5})", r"-*-of-\1", filename)
        patterns = {"allow_patterns": [parts, "config.json"]}
    try:
        folder = Path(huggingface_hub.snapshot_download(source, **patterns, **download))
    except (OSError, ValueError) as error:
        raise Error(
            f"{source!r} is not a file or a folder, and no such model could be downloaded: {error}"
        ) from error
    if filename is None and not any(folder.glob("*.safetensors")):
        raise Error(f"{source!r} has no safetensors files: name a GGUF file with filename=")
    return folder / (filename or "")
