"""An image as the record keeps it."""

import hashlib
import io
from dataclasses import dataclass, field
from typing import Self

import PIL.Image


@dataclass(frozen=True)
class Image:
    """Upright RGB pixels, known by their hash. `rolltree.datasets.load_image` makes one."""

    digest: str
    png: bytes = field(repr=False, compare=False)
    source: str | None = field(default=None, compare=False)

    @classmethod
    def from_rgb(cls, pixels: PIL.Image.Image, source: str | None = None) -> Self:
        digest = hashlib.sha256(f"{pixels.size}".encode() + pixels.tobytes()).hexdigest()[:32]
        encoded = io.BytesIO()
        pixels.save(encoded, "PNG", compress_level=1)
        return cls(digest, encoded.getvalue(), source)

    def pixels(self) -> PIL.Image.Image:
        return PIL.Image.open(io.BytesIO(self.png), formats=["PNG"]).convert("RGB")
