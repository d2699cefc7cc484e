"""The short causal convolution that comes before a recurrence."""
