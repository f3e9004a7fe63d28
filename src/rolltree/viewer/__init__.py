"""A page that shows runs: their curves, their episodes token by token, and each group's tree."""

from rolltree.viewer.app import serving
from rolltree.viewer.snapshot import write_html

__all__ = ["serving", "write_html"]
