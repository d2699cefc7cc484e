"""The Triton driver of the delta rule, KDA and GLA. Read `passes.py` first, then `scan.py` and `gradients.py`."""
