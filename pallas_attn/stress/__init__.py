"""The checks of `python -m pallas_attn --thorough`, which the tests run too. Internal."""
