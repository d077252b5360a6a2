"""What the scheduler is sent for an item, for a pack, or for a prefix that is to be cached."""

from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from sglang_ext.srt.managers import io_struct
from sglang_ext.srt.managers.io_struct import ScoredItem
from sglang_ext.srt.managers.tokenizer.encoder import ItemEncoder
from sglang_ext.srt.managers.tokenizer.req_state import ScoredPrompt
from sglang_ext.srt.managers.tokenizer.scoring import images
from sglang_ext.srt.managers.tokenizer.scoring.call import Call
from sglang_ext.srt.managers.tokenizer.scoring.packs import Pack
from sglang_ext.srt.managers.tokenizer.scoring.read import LengthLimit


class PromptBuilder:
    def __init__(self, call: Call, encoder: ItemEncoder) -> None:
        self.call, self.encoder, options = call, encoder, call.options
        self.logprobs = io_struct.LogprobRequest(
            top_k=options.top_k,
            candidate_ids=[] if options.candidate_ids is None else options.candidate_ids.tolist(),
            as_arrays=True,
            prompt_temperature=options.temperature,
            entropy=options.return_entropy,
            ranks=options.return_ranks,
        )

    def of_item(self, index: int) -> ScoredPrompt:
        ids, positions = self.call.sequences[index]
        prompt = self._item(index, ids, positions, 0)
        if shown := self.call.images.get(index):
            prompt.image_fields = images.request_fields(ids, shown, self.encoder)
            prompt.expand = partial(self._expand, index)
        return prompt

    def of_pack(self, pack: Pack) -> ScoredPrompt:
        call = self.call
        ids, item = pack.request(call.sequences, self._candidates(pack.items), call.guidance)
        return self._prompt(ids, int(np.frombuffer(item.positions or b"", np.int32)[0]), item)

    def of_prefix(self, ids: np.ndarray) -> ScoredPrompt:
        return self._prompt(ids, len(ids), ScoredItem(0, len(ids)))

    def _item(self, index: int, ids: np.ndarray, positions: np.ndarray, least: int) -> ScoredPrompt:
        """Feed the ids before the last scored token, and at least `least` of them."""
        first, last = int(positions[0]), int(positions[-1])
        length = max(last, least)
        is_run = length - first + 1 == len(positions)
        listed = None if is_run else positions.astype(np.int32).tobytes()
        item = ScoredItem(int(ids[last]), length, self._candidates([index]), listed)
        guidance = None
        if (scale := self.call.options.guidance_scale) != 1:
            negative = self.call.negatives.get(index, ids[first - 1 : first])
            guidance = io_struct.GuidanceRequest(scale, negative.tolist())
        return self._prompt(ids[:length], first, item, guidance)

    def _prompt(
        self, ids: np.ndarray, first: int, item: ScoredItem, guidance: Any = None
    ) -> ScoredPrompt:
        """`first` is the position of the first scored token."""
        logprobs = replace(self.logprobs, start=first - 1, item=item)
        return ScoredPrompt(ids, io_struct.ExtRequest(logprobs=logprobs, guidance=guidance))

    def _candidates(self, items: Any) -> bytes | None:
        own = self.call.candidates
        return b"".join(own[index].tobytes() for index in items) if items[0] in own else None

    def _expand(self, index: int, prompt: ScoredPrompt, processed: list[int], media: Any) -> None:
        """Finish the prompt of an item whose images SGLang has just processed."""
        call, end = self.call, self.call.images[index].end
        ids, positions = images.expanded(*call.sequences[index], end, processed, media)
        LengthLimit.of(self.encoder.manager).check(len(ids), "with its images, it ")
        call.expanded[index] = ids, positions
        final = self._item(index, ids, positions, len(processed))
        images.append_text(media, final.ids[len(processed) :].tolist())
        prompt.ids = final.ids
        prompt.ask(start=final.message.logprobs.start, item=final.message.logprobs.item)
