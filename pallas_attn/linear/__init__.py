"""Linear attention. Internal: the API is what `pallas_attn` exports. Read `chunk.py` first."""
