"""Decode attention on a card, in Triton. It reads the paged cache where it lies (Flash-Decoding).

One program takes one KV head of one row, and goes through the row's blocks with a running softmax.
A few long rows would leave most of the card idle, so a row's blocks are dealt to several programs.
Each of these *splits* also gives log Σ exp(score), by which they are then weighed:

    attention = Σ over splits of softmax(log Σ exp(score) of each split) · that split's attention

The rows' lengths are read on the device, so one CUDA graph serves rows of any length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from sparring.fast.cache_memory import BLOCK
from sparring.fast.decode import Attention, PagedCache

# On an H100, no other of 12 settings did better.
PROGRAMS, WARPS, STAGES = 256, 4, 2
MOST_SPLITS = 16
FEWEST_QUERIES = 16  # the rows that a product needs in Triton


@triton.jit
def store_kernel(
    k: tl.tensor,  # [rows, kv_heads × dim]
    v: tl.tensor,
    keys: tl.tensor,  # [blocks × BLOCK, kv_heads × dim]
    values: tl.tensor,
    places: tl.tensor,  # [rows]
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    WIDTH: tl.constexpr,  # kv_heads × dim
    PADDED_WIDTH: tl.constexpr,  # a range must be a power of two
) -> None:
    """Write one row's new key and value into the cache."""
    row = tl.program_id(0)
    channels = tl.arange(0, PADDED_WIDTH)
    is_real = channels < WIDTH
    target = tl.load(places + row) * WIDTH + channels
    tl.store(keys + target, tl.load(k + row * k_stride + channels, mask=is_real), mask=is_real)
    tl.store(values + target, tl.load(v + row * v_stride + channels, mask=is_real), mask=is_real)


@triton.jit
def split_kernel(
    q: tl.tensor,  # [rows, heads, dim]
    keys: tl.tensor,  # [blocks, BLOCK, kv_heads, dim]
    values: tl.tensor,
    tables: tl.tensor,  # [rows, width]
    lengths: tl.tensor,  # [rows]
    parts: tl.tensor,  # it writes this: [rows, heads, splits, dim]
    log_totals: tl.tensor,  # and this: [rows, heads, splits]
    q_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the heads that share a KV head
    PADDED_GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """The attention of one KV head's queries over one split of a row's blocks."""
    kv_head, split, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    length = tl.load(lengths + row).to(tl.int32)
    blocks = tl.cdiv(length, BLOCK)
    blocks_a_split = tl.cdiv(blocks, SPLITS)
    in_group, channels, in_block = (
        tl.arange(0, PADDED_GROUP),
        tl.arange(0, DIM),
        tl.arange(0, BLOCK),
    )
    heads, is_head = kv_head * GROUP + in_group, in_group < GROUP
    own_queries = q + row * q_stride + heads[:, None] * DIM + channels
    queries = tl.load(own_queries, mask=is_head[:, None], other=0.0)  # [group, dim]

    # For each query: its largest score so far, Σ exp(score − largest), and the values' like sum.
    largest = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total = tl.zeros([PADDED_GROUP], tl.float32)
    attended = tl.zeros([PADDED_GROUP, DIM], tl.float32)
    for index in range(split * blocks_a_split, tl.minimum((split + 1) * blocks_a_split, blocks)):
        block = tl.load(tables + row * table_stride + index)  # int64: a layer can pass 2³¹ numbers
        cached = ((block * BLOCK + in_block[:, None]) * KV_HEADS + kv_head) * DIM + channels
        # Without "ieee", fp32 would be multiplied with fp16's digits.
        scores = tl.dot(queries, tl.trans(tl.load(keys + cached)), input_precision="ieee") * scale
        scores = tl.where(index * BLOCK + in_block < length, scores, -1e30)  # [group, BLOCK]
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, fade = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * fade + tl.sum(weights, 1)
        summed = tl.dot(weights.to(queries.dtype), tl.load(values + cached), input_precision="ieee")
        attended = attended * fade[:, None] + summed
        largest = new_largest

    total = tl.maximum(total, 1e-30)  # a split may have no block
    cells = (row * KV_HEADS * GROUP + heads) * SPLITS + split
    own_parts = parts + cells[:, None] * DIM + channels
    tl.store(own_parts, attended / total[:, None], mask=is_head[:, None])
    if SPLITS > 1:
        tl.store(log_totals + cells, largest + tl.log(total), mask=is_head)


@triton.jit
def join_kernel(
    parts: tl.tensor,
    log_totals: tl.tensor,
    attended: tl.tensor,  # it writes this: [rows × heads, dim]
    DIM: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Weigh the splits of one head of one row."""
    head = tl.program_id(0)
    cells, channels = head * SPLITS + tl.arange(0, SPLITS), tl.arange(0, DIM)
    logs = tl.load(log_totals + cells)
    weights = tl.exp(logs - tl.max(logs, 0))
    summed = tl.sum(weights[:, None] * tl.load(parts + cells[:, None] * DIM + channels), 0)
    tl.store(attended + head * DIM + channels, summed / tl.sum(weights, 0))


def paged_attention(kv_cache: PagedCache, length: Tensor, span: int) -> Attention:
    """As decode.masked_attention. It has no use for `span`."""
    c, tables, rows = kv_cache.model.config, kv_cache.tables, len(length)
    blocks, in_block = kv_cache.last_places(length)
    places = blocks * BLOCK + in_block  # [rows]
    width, group = c.kv_heads * c.head_dim, c.heads // c.kv_heads
    padded_group = max(FEWEST_QUERIES, triton.next_power_of_2(group))
    splits = min(MOST_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * c.kv_heads)))

    def attention(q: Tensor, k: Tensor, v: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        q, k, v = q.flatten(1), k.flatten(1), v.flatten(1)  # so a row's heads lie side by side
        widths = (width, triton.next_power_of_2(width))
        store_kernel[(rows,)](k, v, keys, values, places, k.stride(0), v.stride(0), *widths)

        attended = q.new_empty(rows, c.heads, c.head_dim)
        log_totals = q.new_empty(rows, c.heads, splits, dtype=torch.float32)
        parts = attended if splits == 1 else log_totals.new_empty(*log_totals.shape, c.head_dim)
        tensors = (q, keys, values, tables, length, parts, log_totals)
        numbers = (q.stride(0), tables.stride(0), c.head_dim**-0.5)
        sizes = (c.kv_heads, group, padded_group, c.head_dim, BLOCK, splits)
        launch = split_kernel[(c.kv_heads, splits, rows)]
        launch(*tensors, *numbers, *sizes, num_warps=WARPS, num_stages=STAGES)
        if splits > 1:
            launch = join_kernel[(rows * c.heads,)]
            launch(parts, log_totals, attended, c.head_dim, splits, num_warps=1)
        return attended

    return attention
