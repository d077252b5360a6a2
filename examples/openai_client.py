"""Guidance and a thinking budget through the `openai` client.

It needs a reasoning model's server, such as:
python -m sglang.launch_server --model-path Qwen/Qwen3-0.6B --reasoning-parser qwen3
"""

import argparse
import json
from typing import Any

from openai import OpenAI


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://localhost:30000")
    client = OpenAI(base_url=f"{parser.parse_args().url}/v1", api_key="none")
    model = client.models.list().data[0].id

    question = {"role": "user", "content": "Describe the sea."}
    messages: list[Any] = [{"role": "system", "content": "Speak like a pirate."}, question]
    # `metadata` holds only texts, and SGLang's router passes it on.
    budget = {"thinking_token_budget": "8"}
    # Guidance moves away from the same question without the system message.
    guidance = {"guidance_scale": "3", "negative_messages": json.dumps([question])}
    for name, keys in ("plain", budget), ("guided", budget | guidance):
        reply: Any = client.chat.completions.create(
            model=model, messages=messages, max_tokens=40, temperature=0, metadata=keys
        )
        # SGLang's count includes the markers.
        thought, answer = reply.usage.reasoning_tokens, reply.choices[0].message.content
        print(f"{name}, after {thought} reasoning tokens: {answer!r}")


if __name__ == "__main__":
    main()
