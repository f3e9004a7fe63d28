"""Episodes in the forms that other trainers take."""

from rolltree.interop.verl import to_dataproto

__all__ = ["to_dataproto"]
