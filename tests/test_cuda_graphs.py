"""CUDA graphs and compiled layers. Without a GPU, a recording of operators stands in for one."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from bench.workload import complete
from model import Layer, Model
from sampler import Request, Sampling
from sparring.fast.decode import PagedCache
from sparring.fast.flash import ragged_attention
from sparring.fast.fuse import fuse, fused_view, lean_view
from sparring.fast.graphs import GraphedStep
from sparring.fast.kernels import use_if_right
from sparring.fast.scheduler import FastSampler
from sparring.loading.weights import read_config
from tests.kit import at, learner_for, loaded, policy_for, varied_turns
from tests.sampling import assert_true_to_the_model, conversations

SAMPLINGS = [Sampling(0.6), Sampling(0), Sampling(0.6, top_k=20, top_p=0.9), Sampling(top_p=0.9)]


class Recording(TorchDispatchMode):
    """Like a graph, it replays the same operators on the same tensors, and runs no other Python."""

    def __init__(self, step):
        super().__init__()
        self.calls = []
        with self:
            step()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, (args, kwargs or {}), result))
        return result

    def __call__(self):
        fresh = {}
        for function, inputs, result in self.calls:
            args, kwargs = tree_map(lambda x: fresh.get(id(x), x), inputs)
            fresh.update(
                zip(
                    map(id, tree_leaves(result)),
                    tree_leaves(function(*args, **kwargs)),
                    strict=True,
                )
            )


@pytest.mark.parametrize("sampling", SAMPLINGS)
@torch.no_grad()
def test_no_host_read_no_data_dependent_shape_no_stray_device(tiny, sampling):
    # Meta tensors have shapes and no values: reading one, or taking a shape from one, raises.
    meta = torch.device("meta")
    slots = PagedCache(Model(read_config(tiny), meta, torch.bfloat16, rank=4, alpha=8), 4, 32)
    calls = Recording(lambda: slots.step(3, 16, sampling)).calls
    devices = {
        x.device for call in calls for x in tree_leaves(call[1:]) if isinstance(x, torch.Tensor)
    }
    assert devices == {meta}
    banned = {torch.Tag.data_dependent_output, torch.Tag.nondeterministic_seeded}
    assert not [
        function
        for function, *_ in calls
        if banned & set(function.tags) and "attention" not in str(function)
    ]
    indices = [
        index
        for function, (args, _), _ in calls
        if "index_put" in str(function)
        for index in args[1]
    ]
    assert indices
    assert all(index is None or index.dtype == torch.long for index in indices)
    with pytest.raises(RuntimeError):
        bool(slots.length.max() > 0)


def graphed(model, slots=5, capture=Recording):
    sampler = FastSampler(model, slots, 200)
    if model.device.type == "cpu":
        sampler.step = GraphedStep(sampler.kv_cache, capture)
        sampler.burst = 8
    return sampler


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_graphs_stay_right_across_updates_adapters_and_guidance(tiny, device):
    policy = policy_for(tiny, work=3, device=torch.device(device))
    model = policy.sampler.model
    learner = learner_for(policy, lr=1e-2)
    sampler = graphed(model)
    plain = FastSampler(model, 5, 200, graphs=False)
    for adapter, update in (("a", False), ("b", False), ("a", True)):
        if update:
            learner.update(varied_turns(policy), at(1))
        log = conversations(sampler, 0, adapter)
        for request, completion in log:
            assert_true_to_the_model(model, request, completion)
        assert [c.ids for _, c in log] == [c.ids for _, c in conversations(plain, 0, adapter)]
    assert sampler.step.enabled
    assert 4 < len(sampler.step.graphs) <= 8


@pytest.mark.cuda
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_cuda_records_every_way_of_sampling_in_bf16(tiny, sampling):
    sampler = graphed(loaded(tiny, torch.bfloat16, device=torch.device("cuda")))
    request = Request([1, 2, 3], 150)
    [completion] = complete(sampler, [request], "a", sampling)
    assert_true_to_the_model(
        sampler.model, request, completion, sampling.temperature or 1, tolerance=0.25
    )
    assert sampler.step.enabled


@pytest.mark.cuda
@pytest.mark.parametrize(
    "rows, context, kv_heads", [(1, 16, 2), (3, 8192, 2), (40, 512, 1), (5, 512, 4)]
)
def test_flash_attention_equals_masked_attention_on_ragged_rows(tiny, rows, context, kv_heads):
    config = replace(read_config(tiny), kv_heads=kv_heads, head_dim=128)
    slots = PagedCache(Model(config, torch.device("cuda"), torch.bfloat16), rows, context)
    in_fp32 = PagedCache(Model(config, torch.device("cuda"), torch.float32), rows, context)
    assert not use_if_right(ragged_attention, slots)
    assert use_if_right(ragged_attention, in_fp32)
    torch.manual_seed(0)
    inputs = (3 * torch.randn(rows, 4, 128).to(slots.cache), *slots.cache[0].normal_())
    for span in (context, context // 2):
        length = torch.randint(1, span + 1, (rows, 1), device="cuda")
        fast, plain = (
            attention(length, span)(*inputs)
            for attention in (slots.attention, slots.masked_attention)
        )
        torch.testing.assert_close(fast, plain, atol=0.03, rtol=0.02)


@pytest.mark.cuda
def test_compiled_layers_stay_right_across_adapters_in_graphs(tiny):
    model = loaded(tiny, device=torch.device("cuda"))
    assert fuse(model)
    sampler = graphed(model)
    for adapter in "ab":
        for request, completion in conversations(sampler, 0, adapter):
            assert_true_to_the_model(model, request, completion, tolerance=1e-3)
    assert sampler.step.enabled


def with_no_adapter(layer, x, attended):
    bare = deepcopy(layer)
    bare.out.scale = bare.gate_up.scale = bare.down.scale = 0
    return Layer.after_attention(bare, x, attended)


@pytest.mark.parametrize("broken", [lambda *_: 1 / 0, with_no_adapter])
def test_a_failed_or_wrong_compilation_warns_and_changes_nothing(tiny, monkeypatch, capsys, broken):
    monkeypatch.setattr(
        torch, "compile", lambda plain, **_: broken if "after" in plain.__name__ else plain
    )
    model = loaded(tiny, noise=0)  # as at the start of a run
    assert not fuse(model)
    assert "--no-compile" in capsys.readouterr().out
    for request, completion in conversations(FastSampler(model, 3, 200), 0):
        assert_true_to_the_model(model, request, completion)


def failing_after(count):
    recordings = []

    def capture(step):
        recordings.append(Recording(step))
        if len(recordings) > count:
            raise RuntimeError("operation not permitted when stream is capturing")
        return recordings[-1]

    return capture


@pytest.mark.parametrize(
    "capture, reason",
    [
        (failing_after(0), "not permitted"),
        (failing_after(2), "not permitted"),
        (lambda step: lambda: None, "differs"),
    ],
)
def test_a_failed_or_wrong_graph_warns_and_the_run_goes_on(tiny, capsys, capture, reason):
    sampler = graphed(loaded(tiny), capture=capture)
    for request, completion in conversations(sampler, 0):
        assert_true_to_the_model(sampler.model, request, completion)
    printed = capsys.readouterr().out
    assert printed.count("warning") == 1
    assert reason in printed


def test_the_lean_layers_of_a_gpu_compute_what_the_plain_ones_do(tiny):
    model = loaded(tiny)
    sampler = FastSampler(model, 3, 200)
    sampler.kv_cache.model = lean_view(model)
    for adapter in "ab":
        for request, completion in conversations(sampler, 0, adapter):
            assert_true_to_the_model(model, request, completion)
    assert not any("forward" in vars(layer) for layer in model.layers)


def test_compiling_for_the_sampler_leaves_the_model_that_trains_alone(tiny, monkeypatch):
    calls = []

    def pretend_compile(plain, **options):
        def compiled(*arguments):
            calls.append(plain)
            return plain(*arguments)

        return compiled

    monkeypatch.setattr(torch, "compile", pretend_compile)
    model = loaded(tiny)
    sampler = FastSampler(model, 3, 200)
    sampler.kv_cache.model = fused_view(model)
    calls.clear()
    for adapter in "ab":
        for request, completion in conversations(sampler, 0, adapter):
            assert_true_to_the_model(model, request, completion)
    assert calls
    assert not any("before_attention" in vars(layer) for layer in model.layers)
