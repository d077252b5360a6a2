"""The layout of an output token's record: int32 words, floats by their bits."""

import numpy as np

# The token, its logprob, the argmax, the entropy and the rank. Top logprobs, top ids and the
# candidates' logprobs follow.
FIXED_WORDS = 5


def words(top_k: int, candidates: int) -> int:
    return FIXED_WORDS + 2 * top_k + candidates


def columns(top_k: int, candidates: int, within_top_k: int) -> np.ndarray:
    """Return the columns of a record's words within a wider record, whose k is `within_top_k`."""
    ids, rest = FIXED_WORDS + within_top_k, FIXED_WORDS + 2 * within_top_k
    return np.r_[: FIXED_WORDS + top_k, ids : ids + top_k, rest : rest + candidates]


def unpack(data: bytes | bytearray, top_k: int, candidates: int) -> dict[str, np.ndarray]:
    """Return every field of some records, under its name in a reply."""
    integers = np.frombuffer(data, np.int32).reshape(-1, words(top_k, candidates))
    floats, ids = integers.view(np.float32), FIXED_WORDS + top_k
    return {
        "token_ids": integers[:, 0],
        "logprobs": floats[:, 1],
        "entropy": floats[:, 3],
        "ranks": integers[:, 4],
        "top_logprobs": floats[:, FIXED_WORDS:ids],
        "top_ids": integers[:, ids : ids + top_k],
        "candidate_logprobs": floats[:, ids + top_k :],
    }
