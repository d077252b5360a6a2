"""Why a scoring call, or one of its items, is refused."""

from enum import StrEnum
from typing import TypedDict


class Code(StrEnum):
    INVALID = "invalid_item"  # any fault that has no code of its own
    EMPTY = "empty_continuation"
    UNKNOWN_TOKEN = "unknown_token"
    TOO_LONG = "too_long"  # for the context window
    TOO_LARGE = "too_large"  # for the KV pool, or for a call even by itself
    CANDIDATE_COUNT = "candidate_count"  # not one list of candidates for each scored token
    BAD_IMAGE = "bad_image"
    NOT_FINITE = "not_finite"  # the model gave NaN
    MIXED_WEIGHTS = "mixed_weights"  # from a client: an update fell between an item's windows


class Error(TypedDict):
    """What stands in place of an item's result under `on_error="skip"`."""

    code: str
    message: str


class ItemError(ValueError):
    """One item cannot be scored. `field` names the part at fault, and `index` the item.

    A 400 that an item causes has these four arguments as its `item_error`.
    """

    def __init__(
        self, cause: str, code: str = Code.INVALID, field: str = "", index: int | None = None
    ) -> None:
        super().__init__(cause, code, field, index)
        self.cause, self.code, self.field, self.index = cause, str(code), field, index

    def __str__(self) -> str:
        item = "" if self.index is None else f"items[{self.index}]"
        path = ".".join(filter(None, [item, self.field]))
        return f"{path}: {self.cause}" if path else self.cause

    def at(self, index: int | None) -> "ItemError":
        """Return the same error, for the item with this index."""
        return ItemError(self.cause, self.code, self.field, index)

    def as_result(self) -> Error:
        return {"code": self.code, "message": str(self.at(None))}


class TooLarge(ValueError):
    """A call is over a limit that smaller calls may meet."""
