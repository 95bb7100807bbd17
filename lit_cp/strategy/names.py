"""Give Trainer and Fabric the strategies' string names, whichever of lit_cp and Lightning is imported first."""

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each name's ulysses_size and description.
NAMES = {
    "lit_cp": ("auto", "Context parallelism over all devices"),
    "lit_cp_ring": (1, "Ring attention over all devices"),
    "lit_cp_ulysses": ("all", "Ulysses over all devices"),
}


def register_with_lightning() -> None:
    """Register the names now if Lightning is loaded, and otherwise when it is, so that `import lit_cp` stays light."""
    if "lightning" in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _AfterLightning())


def _register() -> None:
    from lightning.fabric.strategies import STRATEGY_REGISTRY
    from lightning.pytorch.strategies import StrategyRegistry

    for registry, kind in (
        (StrategyRegistry, "ContextParallelStrategy"),
        (STRATEGY_REGISTRY, "FabricContextParallelStrategy"),
    ):
        for name, (ulysses_size, description) in NAMES.items():
            registry.register(name, partial(_make, kind), description, override=True, ulysses_size=ulysses_size)


def _make(kind: str, **arguments: Any) -> Any:
    """Build a strategy by its class's name, which imports it only when it is asked for."""
    return getattr(import_module("lit_cp"), kind)(**arguments)


class _AfterLightning:
    """An import hook that finds `lightning` as usual, and registers the names once it has loaded."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "lightning" else None
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_register(module: ModuleType) -> None:
                load(module)
                _register()

            spec.loader.exec_module = load_and_register
        return spec
