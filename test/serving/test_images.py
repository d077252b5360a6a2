"""Images in scoring: a tiny SmolVLM, and a tiny Qwen2-VL, whose positions have three dimensions."""

import base64
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from PIL import Image
from support.checkpoints import tiny_qwen2_vl, tiny_smolvlm
from support.harness import TOLERANCE, only_models, serve
from support.packed import bulk_items, requests_in
from support.scored import arrays_of, check_arrays, close
from support.templates import assistant, user

from sglang_ext import score
from sglang_ext.cli import main


def picture(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(blocks).resize((112, 84), Image.Resampling.NEAREST)


def png(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url(seed):
    return "data:image/png;base64," + base64.b64encode(png(seed)).decode()


def as_url(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return "data:image/*;base64," + base64.b64encode(file.getvalue()).decode()


def shown(text, *seeds):
    parts = [{"type": "image_url", "image_url": {"url": url(seed)}} for seed in seeds]
    return user([*parts, {"type": "text", "text": text}])


class Model:
    def __init__(self, folder, server):
        self.server, self.processor = server, transformers.AutoProcessor.from_pretrained(folder)
        loader = transformers.AutoModelForImageTextToText
        self.model = loader.from_pretrained(folder, dtype=torch.float32)

    def text(self, messages, **options):
        plain = json.loads(json.dumps(messages).replace('"type": "image_url"', '"type": "image"'))
        return self.processor.apply_chat_template(plain, tokenize=False, **options)

    def ids(self, text, seeds):
        images = [picture(seed) if isinstance(seed, int) else seed for seed in seeds]
        return self.processor(text=text, images=images, return_tensors="pt")

    @torch.no_grad()
    def check(self, result, text, seeds, *shape):
        inputs = self.ids(text, seeds)
        assert result.input_ids.tolist() == inputs["input_ids"][0].tolist()
        rows = self.model(**inputs).logits[0, result.positions - 1].double().log_softmax(1).numpy()
        check_arrays(vars(result), rows, result.input_ids[result.positions], *shape)

    def score(self, *items, **options):
        return score(self.server.url, items, return_input_ids=True, **options)


@pytest.fixture(
    scope="module",
    params=[tiny_smolvlm, pytest.param(tiny_qwen2_vl, marks=pytest.mark.each_release)],
)
def model(request, tmp_path_factory):
    folder = request.param(tmp_path_factory.mktemp("model"))
    with serve(folder, env=only_models("qwen2_vl", "transformers")) as server:
        yield Model(folder, server)


def test_one_text_under_two_images_with_the_prefix_cache_on(model):
    chats = [[shown("What is this?", seed), assistant("Some squares.")] for seed in (0, 1)]
    [first] = model.score({"messages": chats[0]}, top_k=3)
    [second] = model.score({"messages": chats[1]})
    model.check(first, model.text(chats[0]), [0], 3)
    model.check(second, model.text(chats[1]), [1])
    assert abs(first.sum_logprob - second.sum_logprob) > 0.01
    again = model.server.post("/v1/logprobs", items=[{"messages": chats[0]}])
    # SGLang caches nothing for a model that it serves through transformers, as it does SmolVLM.
    is_cached = model.model.config.model_type == "qwen2_vl"
    assert again["usage"]["cached_tokens"] == (first.positions[0] - 1) * is_cached
    close(again["results"][0]["logprobs"], first.logprobs)


def test_a_photo_is_upright_and_no_image_takes_anothers_place(model):
    (exif := Image.Exif())[0x0112] = 6
    urls = [as_url(picture(3), "JPEG", exif=exif)]
    urls += [as_url(Image.new("RGB", size, "blue")) for size in ((112, 56), (56, 112))]
    for each in urls:
        chat = [shown("What is this?", 0), assistant("Some squares.")]
        chat[0]["content"][0]["image_url"]["url"] = each
        [result] = model.score({"messages": chat})
        model.check(result, model.text(chat), [transformers.image_utils.load_image(each)])


def test_a_turn_between_two_images(model):
    chat = [shown("Say: Red.", 0), assistant("Red."), shown("And this?", 1), assistant("Red.")]
    result, plain = model.score({"messages": chat}, {"messages": [user("Hi"), assistant("Red.")]})
    model.check(result, model.text(chat), [0, 1])
    assert result.token_ids.tolist() == plain.token_ids.tolist() * 2
    first_turn = model.ids(model.text(chat[:1], add_generation_prompt=True), [0])["input_ids"]
    assert result.positions[0] == first_turn.shape[1]
    assert result.positions[-1] == len(result.input_ids) - 1


def test_image_data_beside_text_and_ids(model):
    question = [shown("What is this?", 2)]
    prompt = model.text(question, add_generation_prompt=True) + "It is"
    ids = model.processor.tokenizer.encode(prompt)
    as_text, as_ids, as_chat = model.score(
        {"context": prompt, "continuation": " blue", "image_data": url(2)},
        {"context": ids, "continuation": " blue", "image_data": [url(2)]},
        {"context": question, "continuation": "It"},
    )
    model.check(as_text, prompt + " blue", [2])
    close(as_ids.logprobs, as_text.logprobs)
    assert as_chat.positions[0] == model.ids(prompt[:-5], [2])["input_ids"].shape[1]


@torch.no_grad()
def test_arrays_guidance_and_a_budget_on_generate(model):
    text, blind = model.text([shown("What is this?", 0)], add_generation_prompt=True), [300, 301]
    inputs = model.ids(text, [0])
    prompt = inputs["input_ids"][0].tolist()
    keys = {"logprob_arrays": True, "guidance_scale": 1.5, "negative_prompt_ids": blind}
    keys |= {"thinking_start": prompt[-2:], "thinking_end": [9], "thinking_token_budget": 1}
    request = {"new": 2, "custom": keys, "logprob_start_len": len(prompt) - 4}
    reply = model.server.generate(None, text=text, image_data=url(0), **request)
    rows = model.model(**inputs).logits[0, -4:].double().log_softmax(1)
    check_arrays(arrays_of(reply, "input"), rows[:-1].numpy(), prompt[-3:])
    other = model.model(input_ids=torch.tensor([blind])).logits[0, -1].double()
    mixed, (first, forced) = other.lerp(rows[-1], 1.5).log_softmax(0), reply["output_ids"]
    close(arrays_of(reply, "output")["logprobs"], [mixed[first], 0], 2 * TOLERANCE)
    assert forced == 9


def test_packs_of_text(model):
    items = bulk_items(0, 64, vocab=900)
    found, requests = requests_in(model.server, lambda: model.score(*items))
    for packed, alone in zip(found[:8], model.score(*items[:8]), strict=True):
        close(packed.logprobs, alone.logprobs)
    # SGLang serves SmolVLM through transformers, whose attention we do not see.
    assert (requests < 8) == (model.model.config.model_type == "qwen2_vl")


def test_guidance_away_from_no_image(model):
    question, answer = shown("What is this?", 0), [300]
    item = {"context": [question], "continuation": answer, "negative_context": [user("What?")]}
    options = {"candidate_ids": [301, 302]}
    [guided] = model.score(item, guidance_scale=2, **options)
    seen, blind = model.score(item, item | {"context": item["negative_context"]}, **options)
    gaps = [np.diff(result.candidate_logprobs) for result in (guided, seen, blind)]
    close(gaps[0], 2 * gaps[1] - gaps[2], 3 * TOLERANCE)


def test_bad_images_are_named(model):
    prompt = model.text([shown("a", 0)], add_generation_prompt=True)
    good = {"context": prompt, "continuation": "a", "image_data": url(0)}
    for change, words in [
        ({"image_data": "data:image/png;base64,AAAA"}, ""),
        ({"context": "No place for it"}, ""),
        ({"continuation": prompt}, "belongs in the context"),
        ({"image_data": [5]}, "must be a URL"),
        ({"image_data": as_url(Image.new("1", (13000, 13000)))}, "limit of 50000000 pixels"),
        ({"image_data": as_url(Image.new("1", (20000, 20000)))}, "limit of 50000000 pixels"),
    ]:
        with pytest.raises(ValueError, match=rf"^items\[1\].*{words}"):
            model.score({"continuation": "a"}, good | change)
    items = [good | {"image_data": "data:image/png;base64,AAAA"}, good]
    bad, scored = model.server.post("/v1/logprobs", items=items, on_error="skip")["results"]
    assert bad["error"]["code"] == "bad_image" and scored["token_ids"]
    model.server.flush()


def test_images_in_files(model, tmp_path):
    chat = [shown("What is this?", 0), assistant("Some squares.")]
    [expected] = model.score({"messages": chat})
    plain, question = [user("What is this?"), chat[1]], chat[0]["content"][1]
    (tmp_path / "pictures").mkdir()
    (tmp_path / "pictures/a.png").write_bytes(png(0))
    rows = [
        {"messages": [user([{"type": "image", "image": "pictures/a.png"}, question]), chat[1]]},
        {"messages": plain, "images": [url(0)]},
        {
            "conversations": [
                {"from": "human", "value": "<image>What is this?"},
                {"from": "gpt", "value": "Some squares."},
            ],
            "image": "pictures\\a.png",
        },
    ]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    parts = [user([{"type": "image"}, question]), assistant([question | {"text": "Some squares."}])]
    stored = {"messages": parts, "images": [{"bytes": png(0), "path": None}]}
    pq.write_table(pa.Table.from_pylist([stored]), tmp_path / "b.parquet")
    flags = f"--output {tmp_path}/out.jsonl --html {tmp_path}/page.html"
    main(f"score {tmp_path} --url {model.server.url} {flags}".split())
    found = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    close([row["score"]["logprobs"] for row in found], [expected.logprobs] * 4)
    assert base64.b64decode(found[3]["images"][0]["bytes"]) == png(0)
    assert (tmp_path / "page.html").read_text().count("[image]What is this?") == 4
