"""Files as people save them."""

import argparse
import bz2
import codecs
import csv
import gzip
import importlib
import io
import json
import lzma
import os
import sys
import zipfile

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sglang_ext.cli import flags

zstd = importlib.import_module(
    ("compression" if sys.version_info >= (3, 14) else "backports") + ".zstd"
)

ENCODINGS = {
    "utf-8": lambda text: text.encode(),
    "utf-8 with a BOM": lambda text: text.encode("utf-8-sig"),
    "utf-16le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16le", "surrogatepass"),
    "utf-16be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16be", "surrogatepass"),
}
PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}
# In UTF-16, U+010A and U+0A0D hold the bytes of line ends. The two after them end no line.
TEXTS = st.text('a "\\{é日😀\u010a\u0a0d\u2028\x0c', max_size=12)


def long_window(data):
    """As `zstd --long=31` packs a pipe."""
    packer = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})
    return packer.compress(data) + packer.flush()


def read(path, data=None, *arguments):
    if data is not None:
        path.write_bytes(data)
    flags.add_score(parser := argparse.ArgumentParser())
    rows = list(flags.input_of(parser.parse_args([str(path), *arguments])).read())
    for row in rows:
        if row.error:
            raise row.failure
    return rows


def fields(*arguments):
    return [line.fields for line in read(*arguments)]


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
    assert [(line.name, line.items["score"]) for line in found] == [
        (f"line {n}", {"continuation": text}) for n, text in enumerate(texts, 1) if text.strip()
    ]


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.txt", b"one\r\n\r\ncaf\xe9\r\nfour", "line 3: not utf-8 text"),
        ("a.txt", b"one\ntwo \xe6\x97", "line 2: not utf-8 text"),
        (
            "a.txt",
            ENCODINGS["utf-16le"]("one\ntwo\n\ud800!\nfour"),
            "line 1 or later: not utf-16le",
        ),
        ("a.txt", "no BOM".encode("utf-16le"), "line 1: not utf-8 text"),
        ("a.txt.gz", gzip.compress(b"one\ntwo\n")[:-8], "line 3: cannot be read"),
        ("a.txt.gz", b"not gzip", "line 1: cannot be read"),
        ("a.jsonl", b'{"text": "a"}\n[1]', "line 2: expected an object"),
        ("a.jsonl", b'{"body": "a", "id": 1}', "--field can name one of: body, id"),
        ("a.jsonl", b'\n{"text": 5}', "line 2: continuation: must be text or token ids"),
        ("a.json", b'[{"text": "a"}, 5]', "row 2: expected an object"),
        ("a.json", b'[{"text": "a"}, {"text"', "not a JSON array"),
        (
            "a.csv",
            b"id,text\n1,a\n2,b,c\n3,d\n",
            "row 2 .line 3.: has 3 cells, and the header has 2",
        ),
        ("a.csv", b"id,body\n1,text\n2,b\n", "--field can name one of: id, body"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "row 1: a quote is unclosed"),
        ("a.csv", b'id,text\n1,a\n2,"Hi" she said\n', "row 2: .*text follows a quoted cell"),
        ("a.csv", b'text\n"Hi" she said\n', "row 1: .*text follows a quoted cell.*--no-quotes"),
        ("a.csv", b"text,text\na,b\n", 'names "text" twice'),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: not utf-8 text"),
        ("a.tsv", b'id\ttext\n1\t"Hi," she said\n', "--no-quotes"),
        ("a.parquet", b"not Parquet", "Parquet"),
        ("a.xlsx", b"PK", "save it as CSV"),
        ("a.zip", b"PK", "cannot be read"),
        (
            "a.txt.zst",
            (packed := zstd.compress(os.urandom(2**15).hex("\n").encode()))[:-9999],
            "cannot",
        ),
        ("a.txt.zst", packed[::-1], "cannot be read"),
        (
            "a.tsv",
            b'id\ttext\n7\t"Go\nb\tc\nd\t3"\ne\tf\n',
            r"\(line 2\).* 2 more lines.*--no-quotes",
        ),
        ("a.csv", b'id,text\n1,"Go\n2,c\n3,3"\n', "look like rows"),
        ("a.csv", b"id,text\n1,a\nid,text,label\n2,b,x\n", "has 3 cells"),
        ("a.csv", b"id,text\n1,a\n\xef\xbb\xbfid,text\n2,b\n", "repeats the header"),
        ("a.csv", b"id,body\n1,a\nid,text,label\n2,b,x\n", "can name one of: id, body"),
        ("a.csv", b"Line\ntext\nmore\n", "can name one of: Line"),
        ("a.csv", b"Text,TEXT\na,b\n", "only by letter case"),
    ],
    ids=range(31),
)
def test_a_bad_line_is_named(tmp_path, name, data, words):
    with pytest.raises(ValueError, match=words):
        read(tmp_path / name, data)


def test_an_encoding_serves_files_without_a_bom(tmp_path):
    for data in "café".encode("cp1252"), "café".encode("utf-16"):
        [line] = read(tmp_path / "a.txt", data, "--encoding", "windows-1252")
        assert line.fields == {"text": "café"}
    for name, text in ("latin-1", "café"), ("utf-8-sig", "café"), ("cp932", "日本"):
        assert fields(tmp_path / "a.txt", text.encode(name), "--encoding", name) == [{"text": text}]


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
    assert [line.items["score"] for line in read(path, None, "--field", "body")] == [
        {"context": "a", "continuation": "b"},
        {"continuation": "c"},
    ]
    with pytest.raises(ValueError, match="row 2: text: must be text"):
        read(path)


CELLS = st.text("a ,;|\t\"'#\n0é", min_size=1, max_size=8).filter(str.strip)


@pytest.mark.parametrize("encoding", ENCODINGS)
@given(
    cells=st.lists(CELLS, min_size=1, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from([[], [["Results"], []], [["Results", "", ""], ["", "", ""]]]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_every_way_of_saving_a_table_gives_the_same_rows(
    tmp_path, encoding, cells, delimiter, newline, title, quoting
):
    rows = [{"id": f"{n:03}", "text": cell, "note": ""} for n, cell in enumerate(cells)]
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, lineterminator=newline, quoting=quoting)
    writer.writerows([*title, rows[0], *map(dict.values, rows), ["", "", ""]])
    name = "a.tsv" if delimiter == "\t" else "a.csv"
    is_ambiguous = any(delimiter in cell and "\n" in cell for cell in cells)
    data, flags = ENCODINGS[encoding](file.getvalue()), ["--quotes"] * is_ambiguous
    assert fields(tmp_path / name, data, *flags) == rows


@pytest.mark.parametrize(
    ("name", "data", "arguments", "texts"),
    [
        ("a.csv", b"text\na; b\nc; d\n", [], ["a; b", "c; d"]),
        ("a.csv", b"sep=;\r\nid;text;\r\n1; a;\r\n", [], [" a"]),
        ("a.csv", b"Made,today\nid,text\n1,a\n", ["--skip-lines", "1"], ["a"]),
        ("a.csv", b"text\na, b\nc\n", [], ["a, b", "c"]),
        ("a.csv", b"Made,today\nid|text|note\r\n1|a|\n  \n2|b|\r", [], ["a", "b"]),
        ("a.csv", b'id,text\n1,"Hi" she said\n', ["--no-quotes"], ['"Hi" she said']),
        ("a.csv", b"id:text\n1:a\n", ["--delimiter", ":"], ["a"]),
        ("a.tsv", b'id\ttext\n1\t"Hi," she said\n', ["--no-quotes"], ['"Hi," she said']),
        ("a.csv.gz", gzip.compress(b"id,text\n1,NULL\n"), [], ["NULL"]),
        ("a.csv", b"id,text\n1,a\n", ["--format", "text"], ["id,text", "1,a"]),
        ("a.log", b"id,text\n1,a\n", ["--format", "csv"], ["a"]),
        ("a.log", b"[1] a\n", [], ["[1] a"]),
        ("a.tsv", b'id\ttext\n1\t"a\n2\tb"\n', ["--quotes"], ["a\n2\tb"]),
        ("a.csv", b'id,text\n1,"Oh, a\nwell, b"\n', [], ["Oh, a\nwell, b"]),
        ("a.csv", b"Made today\n\ntext\na\n", [], ["a"]),
        ("a.txt.zstd", zstd.compress(b"a\n") + long_window(b"b\n"), [], ["a", "b"]),
        ("a.json", '\r\n[\r\n {"text": "é"},\r\n {"text": "b"}]'.encode("utf-16"), [], ["é", "b"]),
    ],
    ids=range(17),
)
def test_formats_and_their_flags(tmp_path, name, data, arguments, texts):
    assert [row["text"] for row in fields(tmp_path / name, data, *arguments)] == texts


def test_a_folder_gives_all_its_data_and_names_the_rest(tmp_path, capsys):
    data = [
        "_b.jsonl",
        "_extra/c.jsonl",
        "lang=en/n=1/0.jsonl",
        "lang=pt%20br/0.jsonl",
        "license.jsonl",
    ]
    for name in [*data, "LICENSE.txt", ".old/d.jsonl", "e.jsonl.bak"]:
        (tmp_path / "lr=1" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "lr=1" / name).write_text(json.dumps({"text": name}))
    rows = [{"text": name} for name in data]
    rows[2:4] = rows[2] | {"lang": "en", "n": "1"}, rows[3] | {"lang": "pt br"}
    assert fields(tmp_path / "lr=1") == rows
    named = capsys.readouterr().err.strip().split(", ")
    assert sorted(map(os.path.basename, named)) == [".old", "LICENSE.txt", "e.jsonl.bak"]
    assert fields(tmp_path / "lr=1/lang*/**/*.jsonl") == rows[2:4]
    assert fields(tmp_path / "lr=1" / data[2], None, f"{tmp_path}/lr=1/{data[3]}") == rows[2:4]


def test_folders_globs_and_zips_come_in_order(tmp_path):
    names = ["b/2.jsonl", "b/1.jsonl", "a.jsonl", "README.txt", ".x.jsonl", "dataset_info.json"]
    for name in [*names, "out.jsonl", "c.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"text": name}))
    with zipfile.ZipFile(tmp_path / "c.txt.zip", "w") as archive:
        for name in "two", "one", "__MACOSX/._one":
            archive.writestr(name, name)
    lines = read(tmp_path, None, "--output", f"{tmp_path}/out.jsonl")
    assert [line.fields["text"] for line in lines] == [*names[2::-1], "one", "two"]
    assert lines[0].name == f"{tmp_path}/a.jsonl, line 1"
    found = fields(tmp_path / "b/*.jsonl", None, f"{tmp_path}/a.jsonl")
    assert [row["text"] for row in found] == ["b/1.jsonl", "b/2.jsonl", "a.jsonl"]


def test_a_line_that_is_read_in_pieces(tmp_path):
    rows = [{"text": "é" * 2_500_000}, {"text": "b"}]
    first, second = (json.dumps(row, ensure_ascii=False) for row in rows)
    for name, data in {
        "a.jsonl": f"{first}\n{second}",
        "a.json": f"[{first},{second}]",
        "a.csv": "text\n{text}\nb\n".format(**rows[0]),
    }.items():
        assert fields(tmp_path / name, data.encode()) == rows


def texts_in(*arguments):
    flags.add_score(parser := argparse.ArgumentParser())
    rows = flags.input_of(parser.parse_args(list(map(str, arguments)))).read()
    return [row.error or row.fields["text"] for row in rows]


@pytest.mark.parametrize("form", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files(tmp_path, form):
    table, path = pa.table({"text": list(map(str, range(200)))}), tmp_path / "a.arrow"
    with form(path, table.schema) as file:
        file.write_table(table, 150)
    assert texts_in(path) == table["text"].to_pylist()
    path.write_bytes(path.read_bytes()[:-100])
    assert "the file is cut off" in texts_in(path)[-1]


def test_folders_of_save_to_disk(tmp_path):
    sets = {
        name: datasets.Dataset.from_dict({"text": [name, "b", "c"]}) for name in ("train", "test")
    }
    datasets.DatasetDict(sets).save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path).map(lambda row: {"text": "cached"})
    assert list(tmp_path.glob("train/cache-*.arrow"))
    assert (
        texts_in(tmp_path, "--split=train") == texts_in(tmp_path / "train") == ["train", "b", "c"]
    )
    assert texts_in(f"file://{tmp_path}", "--split=test", "--limit=2") == ["test", "b"]
    for arguments in [], ["--split=dev"]:
        with pytest.raises(ValueError, match="needs a --split, one of: train, test"):
            texts_in(tmp_path, *arguments)
    with pytest.raises(ValueError, match="--split needs"):
        texts_in(tmp_path / "train", "--split=train")
