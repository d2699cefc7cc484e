"""What the recurrences' Triton kernels share."""
