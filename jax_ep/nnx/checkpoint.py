"""Finds a Hugging Face checkpoint's files, and maps tensors from them as they are asked for."""

import functools
import json
import os
import pathlib
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
from huggingface_hub import errors

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E8M0": jnp.float8_e8m0fnu,
    "U8": np.uint8,
}


class CheckpointError(ValueError):
    """A checkpoint cannot be found, is damaged, or does not hold what was asked for."""


class Checkpoint:
    """A folder, or a model on the hub. A shard is fetched and opened only for a tensor in it."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source, self._revision = os.fspath(source), revision
        folder = pathlib.Path(source).expanduser()
        if folder.is_file():
            raise CheckpointError(f"{self.source} is a file; give the folder that has config.json")
        self._folder = folder if folder.is_dir() else None
        self._headers: dict[str, tuple[dict[str, Any], np.ndarray]] = {}
        self.config = _read_json(self._require("config.json"))

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """The file of each tensor."""
        # As in transformers, one file wins over an index that an earlier save left behind.
        if self._find(_SINGLE):
            names = [_SINGLE]
        elif index := self._find(_INDEX):
            if not isinstance(files := _read_json(index).get("weight_map"), dict):
                raise CheckpointError(f"{index} has no weight_map")
            return files
        else:
            paths = sorted(self._folder.glob("[!.]*.safetensors")) if self._folder else []
            names = [path.name for path in paths]
        if not names:
            doubt = "" if self._folder else ", or Hugging Face cannot be reached"
            raise CheckpointError(f"{self.source} has no {_SINGLE} and no {_INDEX}{doubt}")
        files = {}
        for file in names:
            for name in self._open(file)[0]:
                if files.setdefault(name, file) != file:
                    raise CheckpointError(
                        f"{name} is in both {files[name]} and {file}, and {self.source} has no "
                        f"{_INDEX} to choose between them"
                    )
        return files

    def locate(self, name: str) -> str:
        if name not in self.files:
            raise CheckpointError(f"the tensor {name} is missing from {self.source}")
        return self.files[name]

    def read(self, name: str) -> np.ndarray:
        """A view of the file, of which only the parts that are used are read from disk."""
        header, data = self._open(self.locate(name))
        if (entry := header.get(name)) is None:
            raise CheckpointError(
                f"{name} is missing from {self.files[name]}, where {_INDEX} puts it"
            )
        if entry["dtype"] not in _DTYPES:
            raise CheckpointError(f"{name} has dtype {entry['dtype']}, not one of {list(_DTYPES)}")
        # safetensors cannot hand FP8 to NumPy.
        stored = data[slice(*entry["data_offsets"])]
        return stored.view(_DTYPES[entry["dtype"]]).reshape(entry["shape"])

    def _open(self, file: str) -> tuple[dict[str, Any], np.ndarray]:
        """The header, and the bytes into which it points."""
        if file not in self._headers:
            path = self._require(file)
            try:
                safetensors.safe_open(path, "numpy")  # It checks the header against the file.
            except safetensors.SafetensorError as error:
                raise CheckpointError(f"{path} is damaged; fetch it again: {error}") from error
            content = np.memmap(path, np.uint8, "r")
            end = 8 + int.from_bytes(content[:8].tobytes(), "little")
            header = json.loads(content[8:end].tobytes())
            header.pop("__metadata__", None)
            self._headers[file] = header, np.asarray(content[end:])
        return self._headers[file]

    def _require(self, file: str) -> pathlib.Path:
        if (path := self._find(file)) is None:
            raise CheckpointError(f"{self.source} has no {file}")
        return path

    def _find(self, file: str) -> pathlib.Path | None:
        if self._folder:
            return path if (path := self._folder / file).is_file() else None
        try:
            return pathlib.Path(
                huggingface_hub.hf_hub_download(self.source, file, revision=self._revision)
            )
        except (errors.EntryNotFoundError, errors.HFValidationError, OSError) as error:
            # Offline, a file that the cache lacks may just be the one that this model never had.
            if isinstance(error, errors.EntryNotFoundError) and file in (_SINGLE, _INDEX):
                return None
            raise CheckpointError(
                f"{self.source!r} is not a folder, and its {file} could not be fetched from "
                f"Hugging Face: {error}"
            ) from error


def _read_json(path: pathlib.Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object; got {type(content).__name__}")
    return content
