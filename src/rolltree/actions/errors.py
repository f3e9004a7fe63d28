"""What can be wrong with actions or their tokens."""

from rolltree.errors import InputError


class ActionRangeError(InputError):
    """An action is too large for the tokenizer to represent."""


class ActionDecodeError(InputError):
    """A sequence of ids is not a chunk."""


class IncompleteChunkWarning(UserWarning):
    """Ids that are not exactly one chunk were decoded, and the caller did not ask which."""
