"""Turn an error that a user can act on into one line. It imports nothing slow."""

import re
import traceback
from importlib.util import find_spec
from pathlib import Path

_HEADINGS = (
    "Does not validate against",
    "Subtypes:",
    "Errors:",
    "Given value type:",
    "Given value: Ne",
    "Given value: Na",
)


def is_refusal(error: Exception) -> bool:
    """Otherwise it may be a bug, and its traceback is needed."""
    if isinstance(error, OSError) or type(error).__name__ == "MisconfigurationException":
        return True
    lightning = find_spec("lightning")
    packages = [Path(__file__).parents[1], *(lightning and lightning.submodule_search_locations or ())]
    raised_in = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    return isinstance(error, ValueError | FloatingPointError) and any(map(raised_in.is_relative_to, packages))


def one_line(message: str) -> str:
    """jsonargparse reports a tree, with a branch for each type that it tried. This keeps the reasons in it."""
    lines = [line.strip().removeprefix("- ") for line in message.splitlines()]
    kept = [line for line in lines if line and not line.startswith(_HEADINGS)]
    expected = [line for line in kept if line.startswith("Expected a ")]
    if any(not line.startswith(("Expected a ", "Given value", "Parser key", "Problem with")) for line in kept):
        kept = [line for line in kept if line not in expected] or kept  # one type did fit, and then had a reason
    elif len(expected) > 1:
        kinds = [re.sub(r"Expected a |<class '|'>|typing\.Literal", "", line) for line in expected]
        kept = [line for line in kept if line not in expected] + [f"(expected {' or '.join(kinds)})"]
    return " ".join(dict.fromkeys(kept))
