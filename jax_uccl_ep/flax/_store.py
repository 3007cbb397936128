"""The files of a Hugging Face checkpoint: config.json, and safetensors with or without an index.

Tensors are mapped here and not by `safetensors`, which cannot give FP8 to NumPy.
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import validate_repo_id

CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin")

_DTYPES: dict[str, Any] = {
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    "F8_E4M3": jnp.float8_e4m3fn,
    "F8_E5M2": jnp.float8_e5m2,
    "F8_E8M0": jnp.float8_e8m0fnu,
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "IU" for bits in (8, 16, 32, 64)},
}


class Store:
    """A folder, or a repository on the hub. A file is fetched and mapped when it is first used."""

    def __init__(self, source: str | os.PathLike[str], revision: str | None = None) -> None:
        self.source, self._revision = os.fspath(source), revision
        self._folder = Path(source).expanduser()
        self._is_local = self._folder.exists() or not _is_hub_name(source)
        self._shards: dict[str, dict[str, np.ndarray]] = {}

    def _find(self, name: str) -> Path | None:
        if self._is_local:
            return self._folder / name if (self._folder / name).is_file() else None
        try:
            path = huggingface_hub.hf_hub_download(self.source, name, revision=self._revision)
        except hub_errors.RemoteEntryNotFoundError:
            return None
        except OSError as error:
            if isinstance(error, hub_errors.LocalEntryNotFoundError) and name != CONFIG:
                return None  # Offline, and the rest is in the cache.
            raise FileNotFoundError(
                f"{self.source!r} is no folder, and the hub did not give its {name}: {error}"
            ) from error
        return Path(path)

    def _require(self, name: str) -> Path:
        if path := self._find(name):
            return path
        if self._folder.is_file():
            raise FileNotFoundError(f"{self.source} is a file: give the folder that has {CONFIG}")
        if self._is_local and not self._folder.is_dir():
            raise FileNotFoundError(f"{self.source!r} is not a checkpoint's folder or hub name")
        raise FileNotFoundError(f"{self.source} has no {name}")

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return _read_json(self._require(CONFIG))

    @functools.cached_property
    def _index(self) -> dict[str, Any] | None:
        """None for a single file, which `transformers` prefers too."""
        if self._find(_SINGLE):
            return None
        if not (path := self._find(_INDEX)):
            raise FileNotFoundError(f"{self.source} has neither {_SINGLE} nor {_INDEX}")
        files = (index := _read_json(path)).get("weight_map")
        if not isinstance(files, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in files.values()
        ):
            raise ValueError(f"{path} must have a weight_map from tensors to files beside it")
        return index

    @functools.cached_property
    def files(self) -> dict[str, str]:
        """Each tensor's."""
        if self._index is None:
            return dict.fromkeys(self._shard(_SINGLE), _SINGLE)
        return self._index["weight_map"]

    def _shard(self, name: str) -> dict[str, np.ndarray]:
        if name not in self._shards:
            self._shards[name] = _map(self._require(name))
        return self._shards[name]

    def require_tensor(self, name: str) -> None:
        if name not in self.files:
            raise ValueError(f"{self.source} has no tensor {name}")

    def tensor(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """Only the part that is used gets read."""
        self.require_tensor(name)
        tensor = self._shard(self.files[name]).get(name)
        if tensor is None:
            raise ValueError(f"{self.source}: {self.files[name]} has no tensor {name}")
        if tensor.shape != shape:
            raise ValueError(
                f"{self.source}: by its config.json, {name} must have shape {list(shape)}, "
                f"got {list(tensor.shape)}"
            )
        return tensor


class Folder(Store):
    """A store that can be written, and need not exist yet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(Path(path))
        if any(p.name.startswith("models--") for p in self._folder.resolve().parents[1:2]):
            raise ValueError(f"{self.source} is in the hub's cache: save to a copy of it")
        if _is_hub_name(path) and not self._folder.parent.exists():
            raise ValueError(
                f"{self.source!r} looks like a name on the hub, which cannot be written: save to a "
                f"copy of it, or to './{self.source}' for a new folder"
            )
        if self._folder.is_file():
            raise NotADirectoryError(f"{self.source} is a file: give the checkpoint's folder")
        self.is_new = not self._find(CONFIG)
        if not self._find(_SINGLE) and not self._find(_INDEX):
            others = (f.name for pattern in _WEIGHTS for f in sorted(self._folder.glob(pattern)))
            if other := next(others, None):  # `transformers` would prefer a new index to them.
                raise ValueError(
                    f"{self.source} has {other}, but neither {_SINGLE} nor {_INDEX}: convert it "
                    f"with save_pretrained, or save to an empty folder"
                )
            self._index = {"metadata": {"total_size": 0}, "weight_map": {}}

    def write(self, tensors: Mapping[str, np.ndarray], new_shard: str) -> None:
        """Each tensor replaces its namesake, in that one's file. The rest go to `new_shard`."""
        new_shard = _SINGLE if self._index is None else new_shard
        files = {name: self.files.get(name, new_shard) for name in tensors}
        writers: dict[str, Callable[[Path], Any]] = {}
        growth = 0
        for file in dict.fromkeys(files.values()):
            old = self._shard(file) if file in self.files.values() else {}
            new = old | {name: tensors[name] for name in files if files[name] == file}
            growth += sum(t.nbytes for t in new.values()) - sum(t.nbytes for t in old.values())
            writers[file] = functools.partial(_write_tensors, new)
        if self._index is not None:
            index = self._index | {"weight_map": self.files | files}
            if isinstance(size := index.get("metadata", {}).get("total_size"), int):
                index["metadata"] = index["metadata"] | {"total_size": size + growth}
            writers[_INDEX] = functools.partial(_write_json, index)
        if self.is_new:
            writers[CONFIG] = functools.partial(_write_json, self.config)

        # Nothing is replaced until all is written, so a full disk leaves the checkpoint as it was.
        self._folder.mkdir(parents=True, exist_ok=True)
        drafts = {name: self._folder / f".{name}.{os.getpid()}.partial" for name in writers}
        with contextlib.ExitStack() as stack:
            for name, draft in drafts.items():
                stack.callback(draft.unlink, missing_ok=True)
                writers[name](draft)
                with draft.open("rb") as written:
                    os.fsync(written.fileno())
            for name, draft in drafts.items():
                draft.replace(self._folder / name)


def _is_hub_name(source: Any) -> bool:
    if not isinstance(source, str):
        return False
    try:
        validate_repo_id(source)
    except hub_errors.HFValidationError:
        return False
    return "/" in source


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(value).__name__}")
    return value


def _write_json(value: Any, path: Path) -> None:
    path.write_text(json.dumps(value, indent=2, default=np.generic.item) + "\n")


def _map(path: Path) -> dict[str, np.ndarray]:
    try:
        with safetensors.safe_open(path, "numpy"):  # It checks the header against the file.
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged, cut short or not safetensors: {error}") from None
    data = np.asarray(np.memmap(path, np.uint8, "r"))
    start = 8 + int(data[:8].view("<u8")[0])
    header = json.loads(data[8:start].tobytes())
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(
                f"{path}: {name} has the type {entry['dtype']}, which is not supported"
            )
        first, end = entry["data_offsets"]
        flat = data[start + first : start + end].view(_DTYPES[entry["dtype"]])
        tensors[name] = flat.reshape(entry["shape"])
    return tensors


def _write_tensors(tensors: Mapping[str, np.ndarray], path: Path) -> None:
    # The library would write a transposed view's memory as it lies.
    whole = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    path.touch()
    mode = path.stat().st_mode  # By the umask. The library makes its files private.
    try:
        safetensors.numpy.save_file(whole, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from None
    path.chmod(mode)
