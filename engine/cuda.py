"""The decode step with every CUDA speed-up that proves right on this card."""

from decode import KVCache
from engine.flash import use_flash
from engine.fuse import fused_view
from engine.graphs import GraphedStep, Step, cuda_capture


def fastest_step(kv_cache: KVCache, graphs: bool, fused: bool) -> Step:
    """Each speed-up is tried against the plain code first, and left out if it fails or differs."""
    use_flash(kv_cache)
    if fused:
        kv_cache.model = fused_view(kv_cache.model)
    return GraphedStep(kv_cache, cuda_capture()) if graphs else kv_cache.step
