"""Show the documents, tokens and lengths that training would read."""

import argparse
from typing import Any


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="lit-cp inspect", description=__doc__)
    parser.add_argument(
        "path", nargs="?", metavar="DATA", help="a file, folder, glob or hub id; default: the built-in text"
    )
    parser.add_argument("--model", "--model.name", help="whose tokenizer to use; default: one token a byte")
    parser.add_argument("--seq-len", "--data.seq_len", type=int, default=4096, metavar="N", help="default: %(default)s")
    parser.add_argument("--column", "--data.column", help="default: messages, prompt with completion, or text")
    parser.add_argument("--subset", help="a hub dataset's configuration")
    parser.add_argument("--split", default="train", help="a hub dataset's split; default: %(default)s")
    parser.add_argument("--trust-remote-code", action="store_true", help="run tokenizer code that comes with the model")
    options = parser.parse_args(arguments)

    from lit_cp.finetune.corpus import Corpus
    from lit_cp.finetune.pretrained import load_tokenizer
    from lit_cp.finetune.sources import Source

    source = Source(options.path, options.subset, options.split)
    read, passed_over = source.files()
    tokenizer = load_tokenizer(options.model, options.trust_remote_code)
    corpus = Corpus(source, tokenizer, options.seq_len, options.column)
    summary = corpus.summary
    if len(read) > 1 or passed_over:
        print(
            f"{len(read):,} file(s) read, {len(passed_over):,} passed over",
            *(p.name for p in passed_over[:3]),
            sep="; ",
        )
    print(summary)
    fill = summary.tokens / summary.sequences / options.seq_len
    print(f"Sequences of up to {options.seq_len:,} tokens are {fill:.1%} full.")
    print("\n     tokens  documents")
    for limit, count in sorted(summary.lengths.items()):
        print(f"{f'<= {limit:,}':>11}  {count:9,}  {'#' * -(-40 * count // max(summary.lengths.values()))}")
    print(f"\nThe first document begins, with what is not learnt in [brackets]:\n{_preview(corpus.rows[0], tokenizer)}")


def _preview(row: dict[str, Any], tokenizer: Any) -> str:
    from itertools import groupby

    tokens = list(zip(row["ids"], row["learnt"]))[: min(row["lengths"][0], 300)]
    runs = (
        (learnt, tokenizer.decode([int(i) for i, _ in run])) for learnt, run in groupby(tokens, lambda token: token[1])
    )
    return "".join(text if learnt else f"[{text}]" for learnt, text in runs)
