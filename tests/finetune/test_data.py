import csv
import gzip
import io
import json

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lit_cp.finetune import sources
from lit_cp.finetune.corpus import Corpus
from lit_cp.finetune.data import TextData
from lit_cp.finetune.pieces import Piece, rows
from lit_cp.finetune.pretrained import END_OF_TEXT, byte_tokenizer
from lit_cp.finetune.sources import DataError, Source

TEXTS = ['Café, "naïve"\nsecond line', "007", "NA", "Привет, 世界 🙂", f"quotes {END_OF_TEXT} itself"]
TOKENIZER = byte_tokenizer()


def read(path, seq_len=256, tokenizer=TOKENIZER):
    """Each piece as text, with what is not learnt left out of the second half."""
    found = []
    for row in Corpus(Source(str(path)), tokenizer, seq_len).rows:
        for ids, learnt in zip(*(np.split(row[name], row["lengths"].cumsum()[:-1]) for name in ("ids", "learnt"))):
            found.append((tokenizer.decode(ids), tokenizer.decode(ids[learnt])))
    return sorted(found)


def json_lines(path, *records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def as_csv():
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows([["id", "Text"], *enumerate(TEXTS)])
    return stream.getvalue()


FORMATS = {
    ".txt": TEXTS[0] + "\n",
    ".csv": as_csv(),
    ".json": json.dumps([{"text": text} for text in TEXTS], indent=1) + "\n",
    ".jsonl": "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS),
}


@pytest.mark.parametrize("suffix", FORMATS)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, suffix):
    clean = FORMATS[suffix]
    saved = {
        f"clean{suffix}": clean.encode(),
        f"bom [1]{suffix}": clean.encode("utf-8-sig"),
        f"crlf{suffix}": clean.replace("\n", "\r\n").encode(),
        f"blank{suffix}": f"\n \n{clean}\n\n".encode(),
        f"unended{suffix}": clean.rstrip().encode(),
        f"UPPER{suffix.upper()}": clean.encode(),
        f"packed{suffix}.gz": gzip.compress(clean.encode()),
    }
    for name, contents in saved.items():
        (tmp_path / name).write_bytes(contents)
        texts = TEXTS[:1] if suffix == ".txt" else TEXTS
        assert [whole for whole, _ in read(tmp_path / name)] == sorted(text + END_OF_TEXT for text in texts), name


def test_parquet_folders_globs_and_hub_ids(tmp_path, monkeypatch):
    table = datasets.Dataset.from_dict({"text": TEXTS})
    table.to_parquet(tmp_path / "a [1].PARQUET")
    (tmp_path / "notes.bin").write_bytes(b"\xff")
    expected = read(json_lines(tmp_path / ".hidden.jsonl", *({"text": text} for text in TEXTS)))
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split, streaming: table.to_iterable_dataset())
    assert read(tmp_path) == read(tmp_path / "*.PARQUET") == read("an-org/a-dataset") == expected
    assert Corpus(Source(str(tmp_path)), TOKENIZER, 256).rows[0]["ids"].tolist().count(256) == len(TEXTS)


def test_a_long_file_is_streamed_and_split_without_losing_a_token(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK", 50)
    text = " ".join(f"word{number}" for number in range(400))
    (tmp_path / "long.txt").write_text(text + "\n" * 300)
    corpus = Corpus(Source(str(tmp_path / "long.txt")), TOKENIZER, 100)
    assert TOKENIZER.decode(np.concatenate(list(corpus.rows["ids"]))) == text + END_OF_TEXT
    assert (corpus.summary.split, corpus.summary.tokens, corpus.summary.kinds["text"]) == (1, len(text) + 1, 1)


def test_only_completions_and_the_assistants_turns_are_learnt(tmp_path):
    chat = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, ["a", " a\n", "b", "é"])]
    records = [{"prompt": "2+2=", "completion": "4"}, {"messages": chat}, {"prompt": "x" * 300, "completion": "lost"}]
    path = json_lines(tmp_path / "data.jsonl", *records, {"prompt": "p", "completion": "y" * 300})
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}{{ eos_token }}\n{% endfor %}"
    learnt = [learnt for _, learnt in read(path, tokenizer=tokenizer)]
    assert learnt == [f"4{END_OF_TEXT}", f"a{END_OF_TEXT}é{END_OF_TEXT}", "y" * 255]
    summary = Corpus(Source(str(path)), tokenizer, 256).summary
    assert (summary.cut, summary.kinds["dropped"]) == (1, 1)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.txt", b" \n", "empty"),
        ("a.txt", "café".encode("latin-1"), "UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", b'{"body": "a"}', "no column.*body.*--data.column"),
        ("a.jsonl", b'{"text": 5}', "must be text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "hello"}]}', "no labelled token"),
        ("a.jsonl", b'{"messages": ["hello"]}', "role"),
        ("a.json", b"[1]", "not an object"),
        ("a.json", b'[{"text"', "broken"),
        ("a.csv", b"text\n", "empty"),
        ("a.csv", b"id;text\n1;a", "id;text"),
        ("a.csv", b"text\na,b", "line 2"),
        ("a.parquet", b"PAR1", "broken"),
        ("missing.txt", None, "does not exist"),
    ],
)
def test_bad_data_gets_a_message_that_names_the_file(tmp_path, name, contents, message):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_the_cache_follows_the_file(tmp_path):
    path = json_lines(tmp_path / "a.jsonl", {"text": "first"})
    assert read(path) != read(json_lines(path, {"text": "second"}))


@given(st.lists(st.integers(1, 40), max_size=600))
def test_packing_loses_nothing_and_wastes_little(lengths):
    pieces = [Piece(np.zeros(n), np.zeros(n), "text", index) for index, n in enumerate(lengths)]
    packed = list(rows(pieces, 100))
    assert sorted(piece.document_tokens for row in packed for piece in row) == list(range(len(lengths)))
    assert all(sum(len(piece.ids) for piece in row) <= 100 for row in packed)
    assert len(packed) <= 1.5 * sum(lengths) / 100 + 1


def test_batches_keep_documents_apart_and_validation_is_held_out():
    data = TextData(seq_len=2048, batch_size=2)
    training, validation = data.splits
    assert len(validation) == 4 and not set(training.rows) & set(validation.rows)
    assert data.corpus.summary.tokens > 0.97 * 2048 * data.corpus.summary.sequences
    for batch in data.train_dataloader():
        assert ((batch["position_ids"] == 0) == (batch["labels"] == -100)).all()
