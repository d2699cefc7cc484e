"""Whole models on pallas_attn. Run each with `python -m examples.NAME --help`."""
