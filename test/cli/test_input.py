"""Files as people save them."""

import bz2
import codecs
import gzip
import json
import lzma
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_ext.cli import lines

ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "utf-16le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16le", "surrogatepass"),
    "utf-16be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16be", "surrogatepass"),
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
# In UTF-16, U+010A and U+0A0D hold the bytes of line ends. The two after them end no line.
TEXTS = st.text('a "\\{é日😀\u010a\u0a0d\u2028\x0c', max_size=12)


def read(path, data=None, **options):
    if data is not None:
        path.write_bytes(data)
    with lines.open_source(str(path)) as source:
        return list(lines.read(source, str(path), **options))


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(
    texts=st.lists(TEXTS, max_size=6),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    packer=st.sampled_from(list(PACKERS)),
    as_json=st.booleans(),
    ended=st.booleans(),
)
def test_every_way_of_saving_gives_the_same_items(
    tmp_path, encoding, texts, newline, packer, as_json, ended
):
    rows = [
        json.dumps({"text": text}, ensure_ascii=False) if as_json and text.strip() else text
        for text in texts
    ]
    data = PACKERS[packer](ENCODINGS[encoding](newline.join(rows) + newline * ended))
    found = read(tmp_path / f"in[1].{'jsonl' if as_json else 'txt'}{packer}", data)
    assert [(line.name, line.item) for line in found] == [
        (f"line {n}", {"continuation": text}) for n, text in enumerate(texts, 1) if text.strip()
    ]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", b"one\r\n\r\ncaf\xe9\r\nfour", "line 3: not utf-8 text"),
        ("a.txt", b"one\ntwo \xe6\x97", "line 2: not utf-8 text"),
        ("a.txt", ENCODINGS["utf-16le"]("one\ntwo\n\ud800!\nfour"), "line 3: not utf-16le text"),
        ("a.txt", "no BOM".encode("utf-16le"), "line 1: not utf-8 text"),
        ("a.txt.gz", gzip.compress(b"one\ntwo\n")[:-8], "line 3: cannot be read"),
        ("a.txt.gz", b"not gzip", "line 1: cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n[1]', "line 2: expected an object"),
        ("a.jsonl", b'{"body": "a", "id": 1}', "--field can name one of: body, id"),
        ("a.jsonl", b'\n{"text": 5}', "line 2: continuation: must be text or token ids"),
    ],
    ids=range(9),
)
def test_a_bad_line_is_named(tmp_path, name, data, words):
    with pytest.raises(ValueError, match=words):
        read(tmp_path / name, data)


def test_an_encoding_serves_files_without_a_bom(tmp_path):
    for data in "café".encode("cp1252"), "café".encode("utf-16"):
        [line] = read(tmp_path / "a.txt", data, encoding="windows-1252")
        assert line.fields == {"text": "café"}
    with pytest.raises(ValueError, match="--encoding: morse"):
        read(tmp_path / "a.txt", encoding="morse")


def test_a_pipe_is_read_by_its_name():
    out, into = os.pipe()
    os.write(into, b"one\ntwo\n")
    os.close(into)
    assert [line.fields["text"] for line in read(f"/dev/fd/{out}")] == ["one", "two"]
    os.close(out)


def test_field_chooses_a_column_and_a_bad_row_is_named(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(
        pa.table({"context": ["a", None], "body": ["b", "c"], "text": ["d", None]}), path
    )
    assert [line.item for line in read(path, field="body")] == [
        {"context": "a", "continuation": "b"},
        {"continuation": "c"},
    ]
    with pytest.raises(ValueError, match="row 2: continuation: must be text"):
        read(path)
