"""The simulator catches each planted fault at its line, and passes the same program once it is put right."""

from pathlib import Path

from tests.simulated.cards import simulate

PLANTED = Path(__file__).with_name("planted.py")
SAID = {
    "mixed_devices": "Expected all tensors to be on the same device",
    "read_before_write": "race: sum reads",
    "write_before_read": "race: zero_ writes",
    "early_free": "early free",
    "reuse_before_wait": "early free",
    "upload_before_download": "race: copy_ reads pinned memory",
    "collective_without_wait": "race: sum reads",
    "race_in_backward": "race: sum reads",
}


def test_each_fault_is_named_with_its_line_and_fails_a_script_that_exits_with_0():
    run = simulate(1, PLANTED, "faulty")
    assert run.returncode == 1 and "reached the end" in run.stdout, run.stdout
    marked = [(number, line) for number, line in enumerate(PLANTED.read_text().splitlines(), 1) if "# fault: " in line]
    reports = [line for line in run.stdout.splitlines() if " at planted.py:" in line]
    assert len(reports) == len(marked) == len(SAID), run.stdout
    for (number, line), report in zip(marked, reports):
        assert SAID[line.split("# fault: ")[1]] in report and report.endswith(f"planted.py:{number}"), run.stdout


def test_the_ordered_twins_pass():
    run = simulate(1, PLANTED, "ordered")
    assert (run.returncode, run.stdout) == (0, "reached the end\n")
