"""The model check: run a stand-in whole and in shards on a short probe, and refuse the model if the two differ.

The shards run the real wrappers, on two threads of this process. So the check needs no process group, and a model
that fails on one shard only cannot hang it.
"""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lit_cp.context.attention import attention
from lit_cp.context.group import ContextParallelGroup, Layout
from lit_cp.models.hf.attention import UnsupportedModelError
from lit_cp.models.hf.language_model import ShardedLanguageModel
from lit_cp.models.hf.stand_in import VOCABULARY, stand_in
from lit_cp.transforms.gate import Gate
from lit_cp.transforms.outputs import IGNORED

TOLERANCE = 2e-4  # relative; fp32 rounding stays near 1e-6, and a layer that mixes tokens is above 1e-2

# What a short probe in evaluation mode cannot see.
DENIED_TYPES = {
    "llama4": "its attention temperature and chunks depend on a token's index, from 8,192 tokens on",
    "llama4_text": "its attention temperature and chunks depend on a token's index, from 8,192 tokens on",
}
DENIED_SETTINGS = {
    "layerdrop": "with layerdrop, ranks would skip different layers; set it to 0",
    "decoder_layerdrop": "with decoder_layerdrop, ranks would skip different layers; set it to 0",
}
_MIXERS = re.compile(r"Mamba|Mixer|Conv1d|ShortConv|Recurrent|Rglru|Rwkv|LSTM|GRU|Delta|LinearAttention|Lightning")


def find_fault(model: Any) -> str | None:
    """Why `model` is not exact under context parallelism, or None if it is."""
    config = model.config.get_text_config()
    if config.model_type in DENIED_TYPES:
        return DENIED_TYPES[config.model_type]
    if denied := [reason for name, reason in DENIED_SETTINGS.items() if getattr(config, name, 0)]:
        return denied[0]
    if any(getattr(adapter, "alora_invocation_tokens", None) for adapter in getattr(model, "peft_config", {}).values()):
        return "activated LoRA picks its tokens by their index in the row"
    if model.config.is_encoder_decoder:
        return "it is an encoder-decoder model, and only causal decoders are sharded"
    with quietly(), torch.no_grad():
        try:
            whole_model = stand_in(model)
            batch = probe_batch(whole_model)
            expected = _observe(whole_model, batch)
        except Exception as error:
            return f"the probe could not run it on one device ({brief(error)})"
        try:
            found = _observe_in_shards(model, batch)
        except UnsupportedModelError as error:
            return _likely_cause(model) or str(error)
        except Exception as error:
            return _likely_cause(model) or f"its forward fails when sharded ({brief(error)})"
    for name, whole in expected.items():
        if not (error_size := max(relative_error(shards[name], whole) for shards in found)) <= TOLERANCE:
            cause = _likely_cause(model) or "something other than attention depends on other tokens, or on their index"
            return f"{cause}; sharding changed its {name} by {error_size:.1e} on the probe"
    return None


def refusal(model: Any, fault: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} (model type {model.config.model_type!r}) cannot be sharded exactly: {fault}. Train it "
        "with another strategy or, if you know that it is exact, pass check_model=False."
    )


def probe_batch(model: Any) -> dict[str, Any]:
    """Rows with left and right padding. There are three, so that one is cut even if the model ignores its mask."""
    vocabulary = min(VOCABULARY, getattr(model.config.get_text_config(), "vocab_size", VOCABULARY))
    ids = torch.randint(min(3, vocabulary - 1), vocabulary, (3, 20), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[0, :2] = mask[1, 6:] = mask[2, 3:] = 0
    batch = {"input_ids": ids, "attention_mask": mask, "use_cache": False, "return_dict": True}
    if model.get_output_embeddings() is not None:
        batch["labels"] = ids.masked_fill((mask == 0) | (mask.cumsum(1) == 1), IGNORED)
    return batch


def _observe(model: Any, batch: dict[str, Any]) -> dict[str, Tensor]:
    real = batch["attention_mask"].bool()
    if "labels" not in batch:  # any other head reads gathered hidden states, and needs no check
        return {"hidden states": model.base_model(**batch).last_hidden_state[real]}
    output = model(**batch)
    return {"logits": output.logits[real], "loss": output.loss}


def _observe_in_shards(model: Any, batch: dict[str, Any]) -> list[dict[str, Tensor]]:
    barrier, board = threading.Barrier(2, timeout=300), [torch.empty(0)] * 2
    copy = stand_in(model)
    group = _ThreadGroup(barrier, board)
    ShardedLanguageModel(copy, group, Gate(), tile=None, attend=_attend_gathered)

    def shard(rank: int) -> dict[str, Tensor]:
        group.thread.rank = rank
        try:
            with torch.no_grad():
                return _observe(copy, batch)
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(shard, rank) for rank in range(2)]
    return [
        run.result() for run in sorted(runs, key=lambda run: isinstance(run.exception(), threading.BrokenBarrierError))
    ]


class _ThreadGroup(ContextParallelGroup):
    """A ring of two threads."""

    def __init__(self, barrier: threading.Barrier, board: list[Tensor]) -> None:
        self.size, self.ulysses_size, self.thread = 2, 1, threading.local()
        self._barrier, self._board = barrier, board

    @property
    def rank(self) -> int:  # type: ignore[override]
        return self.thread.rank

    def share(self, x: Tensor) -> list[Tensor]:
        self._board[self.rank] = x
        self._barrier.wait()
        both = list(self._board)
        self._barrier.wait()
        return both

    def all_reduce(self, x: Tensor) -> Tensor:
        return torch.stack(self.share(x)).sum(0)

    def layout(self, seq_len: int, causal: bool = True, cu_seqlens: Any = None) -> Layout:
        return _ThreadLayout(self, tuple(cu_seqlens), causal)


class _ThreadLayout(Layout):
    group: _ThreadGroup

    def gather(self, x: Tensor, dim: int = 1) -> Tensor:
        return self.to_sequence_order(torch.cat(self.group.share(x), dim), dim)


def _attend_gathered(q: Tensor, k: Tensor, v: Tensor, layout: Layout, **options: Any) -> Tensor:
    whole = ContextParallelGroup.alone(kernel="tiled").layout(layout.seq_len, layout.causal, layout.bounds)
    return layout.shard(attention(layout.gather(q), layout.gather(k), layout.gather(v), whole, **options))


def _likely_cause(model: Any) -> str | None:
    kinds = sorted({type(module).__name__ for module in model.modules() if _MIXERS.search(type(module).__name__)})
    if kinds := [kind for kind in kinds if not re.search("Norm|Model|For[A-Z]|MLP|Block|Layer$", kind)]:
        names = ", ".join(kinds[:3])
        return f"its recurrent, convolutional or linear-attention layers ({names}) mix tokens outside attention"
    if getattr(model.config, "alibi", any("alibi" in name for name in dir(type(model.base_model)))):
        return "it adds an ALiBi bias to attention"
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' attention interface"
    return None


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).abs().max() / expected.abs().max()) if found.shape == expected.shape else torch.inf


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0][:160]}"


@contextmanager
def quietly() -> Iterator[None]:
    """The probe leaves no warning, and no mark on the random stream."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            yield
    finally:
        logger.setLevel(level)
