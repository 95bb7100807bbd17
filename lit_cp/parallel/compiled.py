"""torch.compile, with the plain code to fall back on.

A compiler raises errors of every class, so they are told from the model's own by when they come. Until a graph has
started to run, nothing has been computed or sent, and the plain code can take the call: it sends the same messages, so
other ranks need not know, and it raises the model's own errors as themselves. Each new graph is launched once without
communication (`warm_up.py`), which brings the errors of its first launch forward to that time too.

Recomputation must save the same tensors as the forward pass did. So after a failure the graphs that work stay in use,
and only further compilation stops.
"""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from lit_cp.compat import torch_compat
from lit_cp.distributed.rank_sync import brief
from lit_cp.kernels.failures import raise_if_out_of_memory
from lit_cp.kernels.precision import full_precision, training_precision
from lit_cp.parallel.dry_run import Call, dry_run
from lit_cp.parallel.warm_up import warm_up

Backend = str | Callable[..., Any]  # as torch.compile takes it


class _NothingRan(Exception):
    """Leaves a compiled function before it has done anything, where there has been no new failure."""


def _call(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The one function that torch.compile is given. It leaves at once if torch runs it without tracing."""
    if not torch.compiler.is_compiling():  # torch has no graph for this call, and makes none
        raise _NothingRan
    return fn(*args, **kwargs)


@dataclass
class _Attempt:
    """What a call and the graph that torch finds for it tell each other."""

    call: Call
    only_prepares: bool = False
    is_check: bool = False  # it is made under `full_precision`
    has_started: bool = False  # from then on, messages may have been sent
    lookup: ExitStack = field(default_factory=ExitStack)  # settings that hold only until the graph is found


class Compiled:
    """Runs a function as one graph, for any number of tokens. Layers that are alike share it.

    Args:
        backend: torch.compile's.
        on_failure: is told, once, why the function has had to run plain.
    """

    def __init__(self, backend: Backend, on_failure: Callable[[str], None]) -> None:
        own = FunctionType(_call.__code__.replace(), globals())  # torch keeps its graphs, and their count, by code
        self._compiled = torch.compile(own, fullgraph=True, dynamic=True, backend=self._compile)
        self._backend = backend
        self._on_failure = on_failure
        self._failed = False
        self._attempt: _Attempt | None = None

    def __call__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`fn(...)`, for a function that sends nothing and changes nothing, and so may be started again at any time."""
        call = Call(nn.Identity(), args, kwargs)
        return call.to(fn) if self._failed else self.run(fn, call, is_pure=True)

    def run(self, forward: Callable[..., Any], call: Call, is_pure: bool = False) -> Any:
        """The result of a module's `forward`, compiled if it can be.

        An error after the graph has started is raised as it is, since collectives may have been sent, unless the
        function `is_pure`.
        """
        attempt = _Attempt(call)
        fault = None
        try:
            return self._make(attempt, forward)
        except _NothingRan:
            pass
        except Exception as error:
            if attempt.has_started and not is_pure:
                raise
            fault = _fault_of(error)
        result = call.to(forward)  # if the error was the model's own, this raises it, and the compiler is not blamed
        if fault is not None and not self._failed:
            self._failed = True
            self._on_failure(fault)
        return result

    def prepare(self, forward: Callable[..., Any], call: Call) -> str | None:
        """Compile and tune the graph for this call, without running it. Returns why that fails, if it does."""
        try:
            self._make(_Attempt(call, only_prepares=True), forward)
        except _NothingRan:
            pass
        except Exception as error:
            return _fault_of(error)
        return None

    def _make(self, attempt: _Attempt, forward: Callable[..., Any]) -> Any:
        """Find or compile the graph for this call, and run it. Raises `_NothingRan` if there is none to run."""
        if not torch_compat.can_compile():
            raise _NothingRan
        self._attempt = attempt
        try:
            with torch_compat.compile_settings(), training_precision() as attempt.is_check, attempt.lookup:
                if self._failed:
                    attempt.lookup.enter_context(torch.compiler.set_stance("eager_on_recompile"))
                return self._compiled(forward, *attempt.call.args, **attempt.call.kwargs)
        finally:
            self._attempt = None  # it holds the layer's input

    def _compile(self, graph: torch.fx.GraphModule, example: list[Any]) -> Callable[..., Any]:
        """The back end that torch.compile is given."""
        traced = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
        written = [isinstance(x, Tensor) and torch_compat.version(x) > 0 for x in traced]
        compiled = torch_compat.compile_graph(self._backend, graph, example)
        is_warm = False

        def run(*inputs: Any) -> Any:
            nonlocal is_warm
            attempt = self._attempt
            assert attempt is not None
            attempt.lookup.close()  # FlexAttention, inside the graph, must still be able to compile
            if not is_warm:
                if self._failed:  # its calls have run plain, and so must their recomputation
                    raise _NothingRan
                with dry_run(attempt.call.module, attempt.call.hidden.device):
                    warm_up(compiled, inputs, written)
                is_warm = True
            if attempt.only_prepares:
                raise _NothingRan
            attempt.has_started = True
            with full_precision() if attempt.is_check else nullcontext():
                return compiled(*inputs)

        return run


def _fault_of(error: Exception) -> str:
    """Why compiling failed, for a warning. Running out of memory is raised instead."""
    raise_if_out_of_memory(error)
    return f"it does not compile ({brief(getattr(error, 'inner_exception', error))})"
