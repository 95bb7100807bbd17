"""The import paths and calls that scripts rely on."""

import inspect

import numpy as np
import pytest

from lit_cp.finetune.corpus import Corpus, Summary
from lit_cp.finetune.data import Sequences, TextData, collate
from lit_cp.finetune.examples import PLAIN_CHAT_TEMPLATE, example_of
from lit_cp.finetune.pieces import pieces, rows
from lit_cp.finetune.pretrained import END_OF_TEXT
from lit_cp.finetune.sources import DataError, Record, Source, TextPart
from tests.finetune.reading import TOKENIZER, assistant, json_lines, user


def test_text_data_keeps_the_order_of_its_arguments():
    parameters = inspect.signature(TextData).parameters.values()
    assert " ".join(each.name for each in parameters if each.kind != each.KEYWORD_ONLY) == (
        "path seq_len batch_size column subset split val_path val_fraction shuffle tokenizer trust_remote_code"
    )


def test_the_stages_one_by_one_give_the_rows_of_a_corpus(tmp_path):
    chat = [user("a"), assistant("b")]
    path = json_lines(tmp_path / "a.jsonl", {"text": ""}, {"prompt": "p", "completion": "c"}, {"messages": chat})
    (tmp_path / "b.txt").write_text("word " * 20)
    (tmp_path / "c.bin").touch()
    source = Source(str(tmp_path))
    assert source.files() == ([path, tmp_path / "b.txt"], [tmp_path / "c.bin"])
    assert [type(item) for item in source] == [Record] * 3 + [TextPart]

    examples = [example_of(item, TOKENIZER, None) for item in source]
    assert examples[2].text == TOKENIZER.apply_chat_template(chat, chat_template=PLAIN_CHAT_TEMPLATE, tokenize=False)
    packed = [piece.ids for row in rows(pieces(examples, TOKENIZER, 64), 64) for piece in row]
    corpus = Corpus(source, TOKENIZER, 64, None)
    sequences = Sequences(corpus, np.arange(len(corpus.rows)))
    batch = collate([sequences[index] for index in range(len(sequences))])
    assert batch["input_ids"][0].tolist() == np.concatenate(packed).tolist()
    assert TOKENIZER.decode(batch["input_ids"][0]).count(END_OF_TEXT) == 4
    assert sequences.corpus is corpus and corpus.seq_len == 64 and isinstance(corpus.summary, Summary)


def test_example_of_refuses_what_one_example_cannot_hold():
    with pytest.raises(DataError, match=r"line 1.*TextData"):
        example_of(Record("line 1", {"chosen": "a", "rejected": "b"}), TOKENIZER, None)
