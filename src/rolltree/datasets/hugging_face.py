"""Hugging Face data sets, through the optional `datasets` package."""

import hashlib
import re
from pathlib import Path
from typing import Any

from rolltree.datasets.parquet import values_of
from rolltree.datasets.table import Row, quoted
from rolltree.errors import InputError, describe

_SPLIT = re.compile(r"(train|test|validation|valid|val|dev|eval)\b")


def load_named(spec: str) -> "HuggingFace":
    """Open "hf:NAME[:CONFIG][:SPLIT]". NAME is on the hub, or is a folder."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{spec}: needs the datasets package: pip install 'rolltree[datasets]'"
        ) from None
    # A split such as train[:100] has a colon of its own.
    name, *rest = re.split(r":(?![^\[]*\])", spec.removeprefix("hf:"))
    if not name or len(rest) > 2:
        raise InputError(f"{spec}: write hf:NAME[:CONFIG][:SPLIT], as in hf:openai/gsm8k:main:test")
    if len(rest) == 1 and _SPLIT.match(rest[0]):
        rest.insert(0, "")
    config, split = [*rest, "", ""][:2]
    try:
        if any((Path(name) / file).is_file() for file in ("state.json", "dataset_dict.json")):
            dataset = datasets.load_from_disk(name)
            dataset = dataset[split] if split else dataset
        else:
            dataset = datasets.load_dataset(name, config or None, split=split or None)
    except Exception as error:
        raise InputError(f"{spec}: cannot load: {describe(error)}") from error
    if isinstance(dataset, dict) and "train" in dataset:
        dataset = dataset["train"]
    return HuggingFace(dataset, spec)


class HuggingFace:
    def __init__(self, dataset: Any, name: str) -> None:
        if isinstance(dataset, dict):
            if len(dataset) != 1:
                raise InputError(f"{name}: has the splits {quoted(dataset)}. Choose one.")
            (dataset,) = dataset.values()
        if not hasattr(dataset, "__len__"):
            raise InputError(f"{name}: a streamed data set has no row numbers. Load it whole.")
        if dataset.format["type"] == "custom":
            raise InputError(f"{name}: has a transform set. Apply it with map() instead.")
        self.name = name
        self.columns = tuple(dataset.column_names)
        self._arrow = dataset.with_format("arrow")
        self._features = dataset.features.copy()
        _leave_media_encoded(self._features)

    def __len__(self) -> int:
        return len(self._arrow)

    def row(self, index: int) -> Row:
        return self._features.decode_example(self._arrow[index].to_pylist()[0])

    def column(self, name: str) -> list[Any]:
        values = values_of(self._arrow.select_columns([name])[:].column(name))
        return list(self._features.decode_column(values, name))

    def place(self, index: int) -> str:
        return f"row index {index}"

    def fingerprint(self) -> str:
        # The library's own fingerprint is random after a transform that it cannot hash.
        digest = hashlib.sha256(repr(self.columns).encode())
        for rows in self._arrow.iter(256):
            for column in rows.columns:
                digest.update(repr(values_of(column)).encode())
        return digest.hexdigest()


def _leave_media_encoded(feature: Any) -> None:
    """The library's decoders fetch URLs, and know nothing of our limits."""
    if isinstance(feature, dict):
        for inner in feature.values():
            _leave_media_encoded(inner)
    elif hasattr(feature, "feature"):
        _leave_media_encoded(feature.feature)
    elif hasattr(feature, "decode") and type(feature).__name__ != "Json":
        feature.decode = False
