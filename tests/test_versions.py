"""pyproject.toml allows nothing older than the versions that the tests have run with."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]
REQUIRED = [*map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])]


def pins(file):
    lines = (line.partition("#")[0].strip() for line in (ROOT / file).read_text().splitlines())
    return {name: Version(version) for name, version in (line.split("==") for line in lines if line)}


def test_every_dependency_has_a_floor_and_the_oldest_constraints_pin_it():
    oldest = pins("constraints-oldest.txt")
    for requirement in REQUIRED:
        floors = [Version(limit.version) for limit in requirement.specifier if limit.operator == ">="]
        assert floors == [oldest.get(requirement.name)], requirement


def test_the_versions_that_setup_pins_are_allowed():
    pinned = pins("constraints.txt")
    assert not [str(each) for each in REQUIRED if each.name in pinned and pinned[each.name] not in each.specifier]
