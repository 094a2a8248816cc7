"""CUDA graphs. Without a GPU, a recording of operators stands in for one."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from model import Model
from sampler import Request, Sampling
from sparring.fast.agreement import complete
from sparring.fast.decode import PagedCache, masked_attention
from sparring.fast.graphs import GraphedStep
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
    model = Model(read_config(tiny), meta, torch.bfloat16, rank=4, alpha=8)
    slots = PagedCache(model, 4, 32, on_card=True)
    slots.memory.allocate()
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
        sampler.kv_cache.kernel = masked_attention  # the CPU's own has no fixed shapes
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
        assert 2 <= len(sampler.step.graphs) <= 8
        for request, completion in log:
            assert_true_to_the_model(model, request, completion)
        assert [c.ids for _, c in log] == [c.ids for _, c in conversations(plain, 0, adapter)]
    assert sampler.step.enabled


@pytest.mark.cuda
@pytest.mark.parametrize("sampling", SAMPLINGS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cuda_records_every_way_of_sampling_in_16_bits(tiny, sampling, dtype):
    sampler = graphed(loaded(tiny, dtype, device=torch.device("cuda")))
    request = Request([1, 2, 3], 150)
    [completion] = complete(sampler, [request], "a", sampling)
    assert_true_to_the_model(
        sampler.model, request, completion, sampling.temperature or 1, tolerance=0.25
    )
    assert sampler.step.enabled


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
