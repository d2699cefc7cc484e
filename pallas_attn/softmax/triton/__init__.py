"""Softmax attention on Pallas's Triton back end."""

from pallas_attn.softmax.triton.bias import bias_gradient
from pallas_attn.softmax.triton.forward import attend
from pallas_attn.softmax.triton.gradients import gradients

DECODING_BLOCKS = 3  # for each SM: one block alone keeps too few loads in flight

__all__ = ["attend", "bias_gradient", "gradients"]
