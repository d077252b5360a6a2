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
        """Return the fields of each call."""
        return {
            "top_k": self.top_k,
            "candidate_ids": self.candidate_ids,
            "return_entropy": self.entropy,
            "return_ranks": self.ranks,
            "return_input_ids": self.input_ids,
            "return_hidden_states": self.hidden_states,
            "temperature": self.temperature,
            "guidance_scale": self.guidance_scale,
            "scored_turns": self.scored_turns or "all",
            "lora_path": self.lora_path,
        }
