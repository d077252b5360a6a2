"""Mixed requests on a small KV pool with forced retraction, each checked against its solo run."""

import argparse
import asyncio
import shlex
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import httpx
import numpy as np
from bench.engines import launched

KINDS = (
    "scoring",
    "bulk",
    "plain",
    "guided",
    "budgeted",
    "looping",
    "conversation",
    "route",
    "bad",
    "abandoned",
)
FLAGS = "--max-total-tokens 640 --max-running-requests 16 --chunked-prefill-size 64"
START, END = 998, 999  # ids that every model has
MARKERS: dict[str, Any] = {"thinking_start": [START], "thinking_end": [END]}
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}
ROLES = "user", "assistant", "user", "assistant"


class Call(NamedTuple):
    kind: str
    route: str
    body: dict[str, Any]


def make_call(kind: str, random: np.random.Generator) -> Call:
    def ids(most: int) -> list[int]:
        return random.integers(3, START, random.integers(1, most)).tolist()

    if kind == "scoring":
        context = ids(60)
        items = [{"context": context, "continuation": ids(20)} for _ in range(3)]
        options = {"top_k": int(random.integers(4)), "guidance_scale": random.choice([1, 1.5])}
        return Call(kind, "/v1/logprobs", {"items": items} | options)
    if kind == "bulk" or (kind == "abandoned" and random.random() < 0.2):
        start = ids(40) if random.random() < 0.5 else []
        contexts = [start + ids(4) for _ in range(16)]
        items = [{"context": context, "continuation": ids(4)} for context in contexts * 4]
        return Call(kind, "/v1/logprobs", {"items": items, "top_k": int(random.integers(3))})
    if kind in ("conversation", "route"):
        turns = [{"role": role, "content": " ".join(map(str, ids(4)))} for role in ROLES]
        if kind == "conversation":
            return Call(kind, "/v1/logprobs", {"items": [{"messages": turns}], "top_k": 2})
        return on_a_route(turns[:3], random)
    if kind == "looping":
        keys = MARKERS | {"thinking_loop_repeats": 3, "logprob_arrays": True}
        loop = {"logit_bias": {"12": 100}, "max_new_tokens": 40, "custom_params": keys}
        body: dict[str, Any] = {
            "input_ids": [*ids(9), START, *[12] * 60],
            "sampling_params": GREEDY | loop,
        }
        return Call(kind, "/generate", body | {"return_logprob": True})
    if kind == "abandoned" and random.random() < 0.3:
        return Call(kind, "/v1/logprobs", {"items": [{"continuation": ids(90)} for _ in range(20)]})
    guided = {"guidance_scale": random.choice([0.5, 1.5]), "negative_prompt_ids": ids(50)}
    budget = MARKERS | {"thinking_token_budget": int(random.integers(8))}
    bad = [
        {"guidance_scale": -1},
        {"thinking_end": []},
        guided | {"negative_prompt_ids": [5] * 700},
    ]
    choices: dict[str, list[Any]] = {
        "plain": [{}],
        "guided": [guided],
        "budgeted": [budget, budget | guided],
        "bad": bad,
        "abandoned": [{}, guided, budget],
    }
    sampling = GREEDY | {
        "max_new_tokens": 60 if kind == "abandoned" else int(random.integers(1, 14)),
        "custom_params": choices[kind][random.integers(len(choices[kind]))]
        | {"logprob_arrays": True},
    }
    body = {"input_ids": [*ids(50), START], "sampling_params": sampling, "return_logprob": True}
    return Call(kind, "/generate", body | {"logprob_start_len": int(random.choice([-1, 0]))})


def on_a_route(messages: list[dict[str, str]], random: np.random.Generator) -> Call:
    """Guided or not. Its budget binds where a reasoning parser assumes a thought."""
    keys = MARKERS | {"thinking_token_budget": 2, "guidance_scale": random.choice([1, 1.5])}
    route, body = [
        ("/v1/responses", {"input": messages, "max_output_tokens": 8}),
        ("/v1/messages", {"messages": messages, "max_tokens": 6}),
        ("/v1/chat/completions", {"messages": messages, "max_tokens": 6}),
    ][random.integers(3)]
    return Call("route", route, {"temperature": 0} | keys | body)


class Outcome(NamedTuple):
    status: int
    parts: list[dict[str, Any]]  # each has `token_ids` and `logprobs`
    retractions: int = 0
    closes: int | None = None


async def send(client: httpx.AsyncClient, call: Call) -> Outcome:
    response = await client.post(call.route, json=call.body)
    if not response.is_success:
        return Outcome(response.status_code, [])
    if call.route == "/v1/logprobs":
        return Outcome(response.status_code, response.json()["results"])
    if call.kind == "route":  # its text cannot tell a near tie from a fault
        [reply] = response.json().get("choices", [response.json()])
        return Outcome(response.status_code, [], closes=reply["thinking_forced"])
    meta = response.json()["meta_info"]
    outcome = Outcome(200, list(meta["logprob_arrays"].values()), meta["num_retractions"])
    if call.kind == "looping":  # the place of its close depends on the steps in flight
        ids = outcome.parts[1]["token_ids"]
        is_right = ids.count(END) == meta["thinking_forced"] == 1 and set(ids) == {12, END}
        return outcome._replace(status=200 if is_right else 500, parts=[])
    return outcome


def difference(found: Outcome, solo: Outcome) -> float:
    """The largest gap in logprobs. A near tie may part two greedy runs, and they end there."""
    if (found.status, found.closes) != (solo.status, solo.closes):
        return np.inf
    gaps = [0.0]
    for ours, theirs in zip(found.parts, solo.parts, strict=True):
        if len(ours["logprobs"]) != len(theirs["logprobs"]):
            return np.inf
        same = np.cumprod(np.equal(ours["token_ids"], theirs["token_ids"])).sum()
        gaps += np.abs(np.subtract(ours["logprobs"], theirs["logprobs"]))[: int(same) + 1].tolist()
    return float(np.max(gaps))


async def soak(url: str, args: argparse.Namespace) -> list[str]:
    """What went wrong."""
    random = np.random.default_rng(args.seed)
    calls = [make_call(KINDS[index % len(KINDS)], random) for index in range(args.distinct)]
    order = iter(random.permutation(args.requests) % len(calls))
    problems, gaps, counts = [], [0.0], Counter[str]()
    fresh = httpx.Limits(max_keepalive_connections=0)  # the server closes idle connections
    headers = {"Authorization": f"Bearer {args.api_key}"} if args.api_key else {}
    options = {"timeout": args.timeout, "limits": fresh, "headers": headers}
    async with httpx.AsyncClient(base_url=url, **options) as client:
        model = (await client.get("/v1/models")).json()["data"][0]["id"]
        for call in calls:
            call.body.update({"model": model} if call.kind == "route" else {})
        solos = {i: await send(client, c) for i, c in enumerate(calls) if c.kind != "abandoned"}
        for index, solo in solos.items():
            if solo.status != (400 if calls[index].kind == "bad" else 200):
                problems.append(f"call {index} ({calls[index].kind}) got {solo.status} alone")

        async def work() -> None:
            for index in order:
                call = calls[index]
                counts[call.kind] += 1
                if call.kind == "abandoned":
                    with suppress(TimeoutError):
                        await asyncio.wait_for(send(client, call), random.uniform(0.005, 0.3))
                    continue
                found = await send(client, call)
                counts["retractions"] += found.retractions
                gaps.append(difference(found, solos[index]))
                if not gaps[-1] <= args.tolerance:
                    problems.append(
                        f"call {index} ({call.kind}) is {gaps[-1]:.3g} off its solo run"
                    )

        start = time.perf_counter()
        await asyncio.gather(*(work() for _ in range(args.concurrency)))
        print(f"{args.requests} requests in {time.perf_counter() - start:.0f} s:", dict(counts))
        print(f"Largest difference from a solo run: {max(gaps):.2g}")
        problems += [] if counts["retractions"] else ["no request was retracted"]
        return problems + await leftovers(client)


async def leftovers(client: httpx.AsyncClient) -> list[str]:
    """A flush waits for an idle scheduler, and an idle one stops if a slot or a row leaked."""
    if not (await client.post("/flush_cache?timeout=60")).is_success:
        return ["the server never became idle"]
    await asyncio.sleep(2)
    loads = (await client.get("/v1/loads")).json()["loads"]
    used = sum(load["num_used_tokens"] for load in loads)
    print(f"KV slots in use at the end: {used} of {sum(x['max_total_num_tokens'] for x in loads)}")
    return [f"{used} KV slots are still in use"] if used else []


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=30000)
    parser.add_argument("--flags", default="", help="further flags for the server")
    parser.add_argument("--api-key", help="the key of the server at --url, or its admin key")
    parser.add_argument("--url", help="use this running server, which must force retraction")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--distinct", type=int, default=300, help="each has one solo run")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--tolerance", type=float, default=1e-3, help="0.3 suits bfloat16")
    parser.add_argument("--timeout", type=float, default=300, help="seconds that count as a hang")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)
    flags = shlex.split(f"{FLAGS} {args.flags}")
    own = launched(args.model, args.port, flags, SGLANG_TEST_RETRACT="1")
    with nullcontext(args.url) if args.url else own as url:
        problems = asyncio.run(soak(url, args))
    if problems:
        raise SystemExit("\n".join(problems))
    print("Every check holds.")


if __name__ == "__main__":
    main()
