"""The attention of hybrid language models, as Pallas GPU kernels for JAX.

The names in `__all__` are the API. Every other module of the package is internal.
"""

from pallas_attn import testing
from pallas_attn.chunked.packing import segment_ids_from_cu_seqlens
from pallas_attn.conv.api import causal_conv1d
from pallas_attn.core.autodiff import checkpoint_policy
from pallas_attn.core.dispatch import explain
from pallas_attn.delta.api import gated_delta_rule
from pallas_attn.delta_states.api import gated_delta_states
from pallas_attn.delta_step.api import gated_delta_rule_step
from pallas_attn.latent.api import latent_attention
from pallas_attn.linear.api import LinearState, linear_attention
from pallas_attn.softmax.api import flash_attention
from pallas_attn.softmax.jax_nn import dot_product_attention
from pallas_attn.softmax.merge import merge_attention

__version__ = "0.2.0"

__all__ = [
    "LinearState",
    "causal_conv1d",
    "checkpoint_policy",
    "dot_product_attention",
    "explain",
    "flash_attention",
    "gated_delta_rule",
    "gated_delta_rule_step",
    "gated_delta_states",
    "latent_attention",
    "linear_attention",
    "merge_attention",
    "segment_ids_from_cu_seqlens",
    "testing",
]
