"""Write small files, and read a corpus back as text."""

import json

import numpy as np

from lit_cp.finetune.data.corpus import LOSS_MASK, Corpus
from lit_cp.finetune.data.sources import Source
from lit_cp.finetune.data.tokens import Encoder
from lit_cp.finetune.pretrained import byte_tokenizer

TOKENIZER = byte_tokenizer()


def json_lines(path, *records):
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), encoding="utf-8")
    return path


def corpus_of(path, seq_len=2048, tokenizer=TOKENIZER, **options):
    return Corpus(Source(str(path)), Encoder(tokenizer), seq_len, **options)


def documents(corpus):
    """Each piece's tokens, and which of them are in the loss mask."""
    for row in corpus.rows:
        yield from zip(*(np.split(row[name], row["lengths"].cumsum()[:-1]) for name in ("ids", LOSS_MASK)))


def texts(corpus, tokenizer=TOKENIZER):
    return sorted(tokenizer.decode(ids) for ids, _ in documents(corpus))


def turns(corpus, tokenizer=TOKENIZER):
    """Each run of tokens in the loss mask, after all that the model sees before it."""
    found = []
    for ids, loss_mask in documents(corpus):
        edges = np.flatnonzero(np.diff(np.r_[0, loss_mask, 0])).reshape(-1, 2)
        found += [(tokenizer.decode(ids[:start]), tokenizer.decode(ids[start:stop])) for start, stop in edges]
    return sorted(found)


def loss_texts(corpus, tokenizer=TOKENIZER):
    return sorted(reply for _, reply in turns(corpus, tokenizer))


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}
