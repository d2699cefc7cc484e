"""Softmax attention on Mosaic GPU, for Hopper."""

from pallas_attn.softmax.mosaic.forward import attend
from pallas_attn.softmax.mosaic.gradients import gradients

DECODING_BLOCKS = 1  # for each SM, whose shared memory one block's rings fill

__all__ = ["attend", "gradients"]
