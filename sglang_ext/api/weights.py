"""The labels that a reply gives for the weights that scored it."""

from typing import NamedTuple


class Label(NamedTuple):
    files: str  # a checksum of the checkpoint that the process started with, or "" if unknown
    process: str
    updates: str  # how many it has had since

    @classmethod
    def of(cls, text: str) -> "Label":
        return cls(*text.split("."))

    def __str__(self) -> str:
        return ".".join(self)

    def differs(self, other: "Label") -> bool:
        """Return whether the two are known to stand for different weights."""
        if self.process == other.process:
            return self.updates != other.updates
        are_known = self.files and other.files and self.updates == other.updates == "0"
        return bool(are_known) and self.files != other.files
