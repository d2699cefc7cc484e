"""Softmax attention on Pallas's Triton back end."""

from pallas_attn.softmax.triton.bias import bias_gradient
from pallas_attn.softmax.triton.forward import attend
from pallas_attn.softmax.triton.gradients import gradients

__all__ = ["attend", "bias_gradient", "gradients"]
