"""Softmax attention. Read `mask.py` and `tile.py` first."""
