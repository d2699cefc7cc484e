"""The benchmark's problems, by their labels."""

from benchmarks.cases import delta, layers, linear, softmax
from benchmarks.cases.base import Case

CASES: dict[str, Case] = delta.CASES | layers.CASES | linear.CASES | softmax.CASES
