"""A mixture of experts: each token goes through the few MLPs that a router picks for it, and through a shared one."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from examples.model.files import Files
from examples.model.parts import Linear, Mlp, activation_of, gate_and_up, gated, parameter, times


class Router(nnx.Module):
    """Qwen's and Mixtral's scores are a softmax. DeepSeek's and Kimi's are sigmoids, with a bias for the choice."""

    def __init__(self, files: Files, name: str) -> None:
        settings = files.settings
        self.weight = parameter(files.weight(f"{name}.weight", None, settings.hidden_size), jnp.float32)
        experts = self.weight.shape[0]
        self.chosen = settings.num_experts_per_tok
        if not 1 <= self.chosen <= experts:
            raise ValueError(f"config's num_experts_per_tok must lie between 1 and {experts}, got {self.chosen}")
        self.normalizes = files.family.always_normalizes_router or settings.norm_topk_prob
        self.is_sigmoid = files.family.router == "sigmoid"
        if self.is_sigmoid:
            bias = files.weight(f"{name}.e_score_correction_bias", experts)
            self.e_score_correction_bias = parameter(bias, jnp.float32)
            self.groups, self.chosen_groups = settings.n_group, settings.topk_group
            self.factor = settings.routed_scaling_factor

    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The chosen experts and their weights, each [tokens, chosen]."""
        with jax.default_matmul_precision("highest"):  # A small error here can change the choice.
            logits = times(x.astype(jnp.float32), self.weight[...])
        scores = jax.nn.sigmoid(logits) if self.is_sigmoid else jax.nn.softmax(logits)
        _, experts = lax.top_k(self._in_best_groups(scores) if self.is_sigmoid else scores, self.chosen)
        weights = jnp.take_along_axis(scores, experts, -1)
        if self.normalizes:
            weights /= weights.sum(-1, keepdims=True) + 1e-20
        return experts, weights * self.factor if self.is_sigmoid else weights

    def _in_best_groups(self, scores: jax.Array) -> jax.Array:
        """The biased scores, and -inf outside the groups whose two best experts score highest."""
        grouped = (scores + self.e_score_correction_bias[...]).reshape(len(scores), self.groups, -1)
        _, best = lax.top_k(lax.top_k(grouped, 2)[0].sum(-1), self.chosen_groups)
        is_best = jax.nn.one_hot(best, self.groups, dtype=bool).any(-2)
        return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(scores.shape)


class Experts(nnx.Module):
    """The weights are [experts, outputs, inputs]. Files hold them so, or as one MLP for each expert."""

    def __init__(self, files: Files, name: str, count: int, dtype: DTypeLike) -> None:
        features = files.settings.hidden_size
        if files.has(f"{name}.gate_up_proj"):
            first = files.weight(f"{name}.gate_up_proj", count, None, features)
            second = files.weight(f"{name}.down_proj", count, features, first.shape[1] // 2)
        else:
            mlps = [f"{name}.{index}" for index in range(count)]
            first = np.stack([gate_and_up(files, mlp, "weight", None, features) for mlp in mlps])
            second = np.stack([files.weight(f"{mlp}.down_proj.weight", features, first.shape[1] // 2) for mlp in mlps])
        self.gate_up_proj, self.down_proj = parameter(first, dtype), parameter(second, dtype)
        self.activation = activation_of(files)

    def __call__(self, x: jax.Array, experts: jax.Array, weights: jax.Array) -> jax.Array:
        """Sorts the pairs of a token and an expert by expert, so that each expert multiplies consecutive rows."""
        tokens, chosen = experts.shape
        order = jnp.argsort(experts.ravel())
        sizes = jnp.bincount(experts.ravel(), length=self.down_proj.shape[0])

        def each_by_its_expert(rows: jax.Array, weight: nnx.Param[jax.Array]) -> jax.Array:
            return lax.ragged_dot(rows, weight[...].mT.astype(x.dtype), sizes)

        hidden = gated(self.activation, each_by_its_expert(x[order // chosen], self.gate_up_proj))
        outputs = each_by_its_expert(hidden, self.down_proj)[jnp.argsort(order)].reshape(tokens, chosen, -1)
        return (outputs.astype(jnp.float32) * weights[..., None]).sum(1).astype(x.dtype)


class Mixture(nnx.Module):
    """Mixtral has no shared expert, the small Granites have nothing else, and Qwen gates it."""

    def __init__(self, files: Files, name: str, dtype: DTypeLike) -> None:
        shared, shared_gate = f"{name}.shared_experts", f"{name}.shared_expert_gate.weight"
        has_shared = files.has(f"{shared}.down_proj.weight")
        self.gate = Router(files, f"{name}.gate") if files.has(f"{name}.gate.weight") or not has_shared else None
        self.experts = None if self.gate is None else Experts(files, f"{name}.experts", len(self.gate.weight), dtype)
        self.shared_experts = Mlp(files, shared, dtype) if has_shared else None
        self.shared_expert_gate = Linear(files.weight(shared_gate), None, dtype) if files.has(shared_gate) else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.zeros_like(x) if self.shared_experts is None else self.shared_experts(x)
        if self.shared_expert_gate is not None:
            y *= jax.nn.sigmoid(self.shared_expert_gate(x))
        if self.gate is not None and self.experts is not None:
            tokens = x.reshape(-1, x.shape[-1])
            y += self.experts(tokens, *self.gate(tokens)).reshape(x.shape)
        return y
