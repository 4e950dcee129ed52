"""Reads DeePMD-kit's .yaml and .dp files into a nested dict, without running anything in them."""

import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np


def read(path: Path) -> Any:
    readers = {".yaml": _read_yaml, ".yml": _read_yaml, ".dp": _read_hdf5}
    if path.suffix.lower() not in readers:
        raise ValueError(
            f"only .yaml and .dp files can be read; convert this one with "
            f"`dp convert-backend {path.name} {path.stem}.dp`"
        )
    return readers[path.suffix.lower()](path)


def _optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"reading this file needs {module}: pip install 'jaxops[deepmd]'"
        ) from error


def _read_yaml(path: Path) -> Any:
    yaml = _optional("yaml")

    class Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
        """Refuses a repeated key, of which PyYAML would silently keep the last."""

        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            seen = set()
            for key, _ in node.value:
                if str(key.value) in seen:
                    raise ValueError(f"line {key.start_mark.line + 1} repeats the key {key.value}")
                seen.add(str(key.value))
            return super().construct_mapping(node, deep)

    try:
        with path.open("rb") as stream:
            return yaml.load(stream, Loader)
    except yaml.YAMLError as error:
        raise ValueError(f"not plain YAML (tags are never run): {error}") from None


def _read_hdf5(path: Path) -> Any:
    h5py = _optional("h5py")

    def dataset(file: Any, name: str) -> np.ndarray:
        # Links and external storage could pull in other files.
        name = name.removeprefix("/")
        if "/" in name or not isinstance(file.get(name, getlink=True), h5py.HardLink):
            raise ValueError(f"the array {name} is not in the file")
        if not isinstance(data := file[name], h5py.Dataset) or data.external or data.is_virtual:
            raise ValueError(f"the array {name} is not stored in the file itself")
        return data[()]

    def resolve(file: Any, node: Any, is_variable: bool) -> Any:
        if isinstance(node, dict):
            return {k: resolve(file, v, is_variable or k == "@variables") for k, v in node.items()}
        if isinstance(node, list):
            return [resolve(file, item, is_variable) for item in node]
        return dataset(file, node) if is_variable and isinstance(node, str) else node

    with path.open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                if "json" not in file.attrs:
                    raise ValueError(
                        "this HDF5 file has no `json` attribute, so it is no .dp model"
                    )
                return resolve(file, json.loads(file.attrs["json"]), is_variable=False)
        except OSError as error:
            raise ValueError(f"not a whole HDF5 file: {error}") from None


class Section:
    """One dict of a model file. It knows its path for messages, and which keys have been read."""

    def __init__(self, entries: Any, path: str) -> None:
        if not isinstance(entries, dict):
            raise ValueError(f"{path or 'the file'} must be a mapping, got {entries!r:.60}")
        self.entries, self.path, self._read = entries, path, {"@class"}

    def name(self, key: str) -> str:
        return f"{self.path}.{key}".lstrip(".")

    def get(self, key: str, kind: Any = object) -> Any:
        """The entry, which must exist and be of this type."""
        self._read.add(key)
        if key not in self.entries:
            raise ValueError(f"{self.name(key)} is missing")
        if not isinstance(value := self.entries[key], kind):
            wanted = getattr(kind, "__name__", kind)
            raise ValueError(f"{self.name(key)} must be of type {wanted}, got {value!r:.60}")
        return value

    def has(self, key: str) -> bool:
        return self.entries.get(key) is not None

    def section(self, key: str) -> "Section":
        return Section(self.get(key), self.name(key))

    def sections(self, key: str, count: int | None = None) -> list["Section"]:
        items = self._list(key, count)
        return [Section(item, f"{self.name(key)}[{i}]") for i, item in enumerate(items)]

    def array(self, key: str, *shape: int | None) -> np.ndarray:
        return _array(self.get(key), self.name(key), shape)

    def arrays(self, key: str, count: int, *shape: int | None) -> list[np.ndarray]:
        items = self._list(key, count)
        return [_array(item, f"{self.name(key)}[{i}]", shape) for i, item in enumerate(items)]

    def require(self, key: str, *supported: Any) -> None:
        """Refuses any other value, if the key is there."""
        if key in self.entries and self.get(key) not in supported:
            options = " or ".join(map(repr, supported))
            raise ValueError(f"{self._setting(key)} is not supported; only {options} is")

    def finish(self, *harmless: str) -> None:
        """Refuses every option that was neither read nor switched off, known to us or not."""
        unread = [key for key in self.entries if key not in self._read and key not in harmless]
        if refused := [self._setting(key) for key in unread if not _is_off(self.entries[key])]:
            raise ValueError(f"{', '.join(refused)} is not supported")

    def _list(self, key: str, count: int | None) -> list[Any]:
        items = self.get(key, list)
        if not items or count not in (None, len(items)):
            raise ValueError(
                f"{self.name(key)} must have {count or 'some'} entries, got {len(items)}"
            )
        return items

    def _setting(self, key: str) -> str:
        return f"{self.name(key)} = {self.entries[key]!r:.60}"


def _is_off(value: Any) -> bool:
    if isinstance(value, list):
        return all(item is None for item in value)
    return not isinstance(value, np.ndarray) and value in (None, 0, {})


def _array(node: Any, name: str, shape: tuple[int | None, ...]) -> np.ndarray:
    """A finite array of this shape, in which None is any size."""
    stored = (
        node if isinstance(node, dict) else {"value": node, "dtype": getattr(node, "dtype", None)}
    )
    dtype = np.float32 if str(stored.get("dtype")) in ("float32", "float16") else np.float64
    try:
        array = np.asarray(stored.get("value"), dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from None
    if array.ndim != len(shape) or any(
        n not in (None, m) for n, m in zip(shape, array.shape, strict=True)
    ):
        raise ValueError(
            f"{name} must have shape {str(shape).replace('None', 'any')}, got {array.shape}"
        )
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has entries that are missing or not finite")
    return array
