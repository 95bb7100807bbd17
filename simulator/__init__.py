"""Simulated CUDA cards for a CPU build of torch: test equipment, which `scripts/simulate-gpu` starts.

A script that runs in the simulator may import this package to measure itself. See docs/simulator.md.
"""

from simulator.measurement import Measurement, measure, measure_steps
from simulator.native import without_values

__all__ = ["Measurement", "measure", "measure_steps", "without_values"]
