"""A transformer's layer, for every model and every back end."""

from collections.abc import Callable
from dataclasses import replace
from typing import Generic

from shared.kernels.operators import Attention, Heads, Operators, Projection, Rows, Stream
from shared.models.spec import LayerSpec, LayerWeights


class Layer(Generic[Stream, Rows]):
    """`qkv_proj` stands in for the first product, where attention has no need of it."""

    def __init__(
        self,
        weights: LayerWeights,
        spec: LayerSpec,
        operators: Operators[Stream, Rows],
        number: int = 0,
        qkv_proj: Projection[Stream, Rows] | None = None,
    ) -> None:
        project, add, norm = operators.projection, operators.addition, spec.norm_of
        gains = weights.qk_norm
        self._heads = Heads(
            layer=number,
            count=spec.heads,
            kv_count=spec.kv_heads,
            width=spec.head_dim,
            scale=spec.attention_scale,
            epsilon=spec.epsilon,
            rotary=weights.rotary,
            qk_norm=None if gains is None else gains.to(operators.device).contiguous(),
            window=weights.window,
        )
        attention_norm = norm(weights.attention_norm)
        if weights.norms_embeddings:
            attention_norm = replace(attention_norm, replaces_stream=True)
        self._qkv_proj = qkv_proj or project(attention_norm, weights.qkv_proj)
        self._o_proj = add(weights.o_proj)
        if weights.cross:
            self._cross_q_proj = project(norm(weights.cross.norm), weights.cross.q_proj)
            self._cross_o_proj = add(weights.cross.o_proj)
        self._up_proj = project(norm(weights.mlp_norm), weights.up_proj, spec.activation)
        self._down_proj = add(weights.down_proj)

    def __call__(
        self,
        x: Stream,
        attention: Attention[Rows],
        cross_attention: Attention[Rows] | None = None,
        keep: Callable[[Stream], Stream] | None = None,
    ) -> Stream:
        """A last layer's attention may answer for only some rows, which `keep` then picks."""
        x, qkv = self._qkv_proj(x)
        x = self._o_proj(keep(x) if keep else x, attention(self._heads, qkv))
        if cross_attention:
            x, queries = self._cross_q_proj(x)
            x = self._cross_o_proj(x, cross_attention(self._heads, queries))
        x, inner = self._up_proj(x)
        return self._down_proj(x, inner)
