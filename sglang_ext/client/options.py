"""How a run scores its rows."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Scoring:
    """The command's options for scoring, under the names of its flags."""

    top_k: int = 0
    candidate_ids: list[int] | None = None
    entropy: bool = False
    ranks: bool = False
    input_ids: bool = False
    hidden_states: bool = False
    temperature: float = 1.0
    guidance_scale: float = 1.0
    scored_turns: str | None = None
    stride: int | None = None
    window: int | None = None
    lora_path: str | None = None

    def call_fields(self) -> dict[str, Any]:
        """Return the fields of each call, in which `entropy` is `return_entropy`, and so on."""
        own = {k: v for k, v in vars(self).items() if k not in ("stride", "window")}
        fields = {f"return_{k}" if isinstance(v, bool) else k: v for k, v in own.items()}
        return fields | {"scored_turns": self.scored_turns or "all"}
