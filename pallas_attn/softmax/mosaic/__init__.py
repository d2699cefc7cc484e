"""Softmax attention on Mosaic GPU, for Hopper."""

from pallas_attn.softmax.mosaic.forward import attend
from pallas_attn.softmax.mosaic.gradients import gradients

__all__ = ["attend", "gradients"]
