"""Linear attention on Triton."""
