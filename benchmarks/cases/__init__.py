"""The benchmark's problems, by their labels."""

from benchmarks.cases import delta, latent, layers, linear, softmax
from benchmarks.cases.base import Case

CASES: dict[str, Case] = delta.CASES | latent.CASES | layers.CASES | linear.CASES | softmax.CASES
