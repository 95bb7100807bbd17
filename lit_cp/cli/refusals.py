"""Turn an error that a user can act on into one line. It imports nothing slow."""

import re
import traceback
from importlib.util import find_spec
from pathlib import Path

_HEADING = re.compile(r"Does not validate|Subtypes:|Errors:|Given value type:|Given value: (NestedArg|Namespace)")
_EXPECTED = re.compile(r"Expected a (?:<class '|typing\.Literal)?(.*?)(?:'>)?$")


def is_refusal(error: Exception) -> bool:
    """Return whether `error` is about the user's input. Any other may be a bug, and its traceback is needed.

    Errors of the operating system and Lightning's misconfigurations are. A ValueError or FloatingPointError is only if
    lit_cp or Lightning raised it.
    """
    if isinstance(error, OSError) or type(error).__name__ == "MisconfigurationException":
        return True
    packages = [Path(spec.origin).parent for spec in map(find_spec, ("lit_cp", "lightning")) if spec and spec.origin]
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return isinstance(error, ValueError | FloatingPointError) and any(map(raised_in.is_relative_to, packages))


def one_line(message: str) -> str:
    """Reduce an error of jsonargparse to the key and the reasons.

    It reports a tree, with a branch for each type that it tried.
    """
    *path, innermost = re.split(r'Parser key "(.*?)":', message)
    key = ".".join(path[1::2])
    lines = [line.strip().removeprefix("- ") for line in innermost.splitlines()]
    lines = [line for line in dict.fromkeys(lines) if line and not _HEADING.match(line)]
    kinds = [match[1] for line in lines if (match := _EXPECTED.match(line))]
    others = [line for line in lines if not _EXPECTED.match(line)]
    if kinds and all(line.startswith("Given value") for line in others):  # no type got as far as a reason
        others.insert(0, f"Expected {' or '.join(kinds)}.")
    return " ".join([f"{key}:", *others] if key else others)
