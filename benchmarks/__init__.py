"""Times pallas_attn beside its peers: `python -m benchmarks --help`."""
