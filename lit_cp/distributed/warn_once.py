"""Warn of a cause once, however many layers and steps meet it.

Python's own filter does not do this job. It tells messages apart by their text, which often names a layer, and it
forgets what it has shown whenever any library changes the filters.
"""

from collections.abc import Callable, Hashable


class WarnOnce:
    """A warning function that passes on only the first message for each key."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._seen: set[Hashable] = set()

    def __call__(self, message: str, key: Hashable = None) -> None:
        """Warn, unless `key` has been seen. All messages without a key count as one."""
        if key not in self._seen:
            self._seen.add(key)
            self._warn(message)

    def silence(self, key: Hashable) -> None:
        """Never warn of `key`."""
        self._seen.add(key)

    def reset(self) -> None:
        """Forget every key."""
        self._seen.clear()
