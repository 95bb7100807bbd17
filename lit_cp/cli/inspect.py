"""Show the documents, tokens and lengths that training would read."""

import argparse
from itertools import groupby
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from lit_cp.finetune.data.corpus import Corpus

SHOWN = 300  # tokens of the first document, and of a prompt within it


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lit-cp inspect", description=__doc__)
    add = parser.add_argument
    add("path", nargs="*", metavar="DATA", help="files, folders, globs or hub ids; default: the built-in text")
    add(
        "--model",
        "--model.name",
        dest="tokenizer",
        help="whose tokenizer and processor to use; default: one token a byte",
    )
    add("--seq-len", "--data.seq_len", type=int, default=4096, metavar="N", help="default: %(default)s")
    add("--column", "--data.column", help="default: the columns of the first layout that a row fills")
    add("--layout", "--data.layout", help="messages, completion, text, pairs, sharegpt, alpaca or tokens")
    add("--subset", "--data.subset", help="a hub dataset's configuration")
    add("--split", "--data.split", default="train", help="of a hub dataset, or a saved one; default: %(default)s")
    add("--chat-template", "--data.chat_template", metavar="FILE", help="in place of the tokenizer's")
    add("--parse-special-tokens", action="store_true", help="read special tokens spelt out in plain text as tokens")
    add("--revision", "--model.revision", help="a branch, tag or commit of the hub model")
    add("--trust-remote-code", action="store_true", help="run tokenizer code that comes with the model")
    options = vars(parser.parse_args(arguments))

    from lit_cp.finetune.data import TextData

    data = TextData(options.pop("path") or None, **options)
    for index, corpus in enumerate(data.corpora):
        print("\n" * bool(index) + corpus.describe())
        summary = corpus.summary
        if not summary.pairs:
            fill = summary.tokens / summary.sequences / data.seq_len
            print(f"Sequences of up to {data.seq_len:,} tokens are {fill:.1%} full.")
        print("\n     tokens  documents")
        for limit, count in sorted(summary.lengths.items()):
            print(f"{f'<= {limit:,}':>11}  {count:9,}  {'#' * -(-40 * count // max(summary.lengths.values()))}")
        print(
            f"\nThe first document begins, with what is not learnt in [brackets]:\n{_preview(corpus, data.tokenizer)}"
        )


def _preview(corpus: "Corpus", tokenizer: "PreTrainedTokenizerBase") -> str:
    """The middle of a long prompt is left out, so that what is learnt is always seen."""
    row, shown, room = corpus.rows[0], [], SHOWN
    length, placeholders = row["lengths"][0], corpus.vision.sight.placeholders if corpus.vision else ()
    for is_learnt, run in groupby(zip(row["ids"][:length].tolist(), row["learnt"]), lambda token: token[1]):
        ids = [token for token, _ in run]
        if is_learnt:
            shown.append(tokenizer.decode(ids[:room]))
            room -= len(ids)
        else:
            ids = _counted(ids, placeholders, tokenizer)
            parts = [ids] if len(ids) <= SHOWN else [ids[: SHOWN // 2], ids[-SHOWN // 2 :]]
            shown.append(f"[{' ... '.join(tokenizer.decode(part) for part in parts)}]")
        if room <= 0:
            break
    return "".join(shown)


def _counted(ids: list[int], placeholders: tuple[int, ...], tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """An image's run of placeholders becomes one, and their number."""
    short = []
    for token, run in groupby(ids):
        if (count := len(list(run))) > 1 and token in placeholders:
            short += [token, *tokenizer.encode(f"*{count}", add_special_tokens=False)]
        else:
            short += [token] * count
    return short
