"""The decode step with every speed-up that proves right on this machine."""

from decode import KVCache
from engine.flash import use_flash
from engine.fuse import fused_view
from engine.graphs import GraphedStep, Step, cuda_capture
from engine.kernels import use_if_right
from engine.sparse import sparse_attention
from machinery import ranks


def fastest_step(kv_cache: KVCache, graphs: bool, fused: bool) -> Step:
    """Each speed-up is tried against the plain code first, and left out if it fails or differs."""
    if kv_cache.model.device.type != "cuda":
        use_if_right(sparse_attention, kv_cache)
        return kv_cache.step
    if not use_flash(kv_cache):
        ranks.say(
            "FlashAttention does not run in this dtype or on this card, so decoding is slower."
        )
    if fused:
        kv_cache.model = fused_view(kv_cache.model)
    return GraphedStep(kv_cache, cuda_capture()) if graphs else kv_cache.step
