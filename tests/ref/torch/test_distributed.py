"""DistributedDataParallel over gloo, in three real processes. The first two form a group."""

import copy

import pytest
import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from bwref.torch import BatchWhitening, SwitchableWhitening, convert
from tests.support import oracle
from tests.support.oracle import METHODS, assert_close

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:A batch of")]
# How many of the 24 examples each process has, the module's arguments, and how it is run.
CASES = {
    **{method: ((5, 12, 7), {"method": method}) for method in METHODS},
    "empty": ((0, 24, 0), {"method": "zca", "momentum": None}),
    "masked": ((1, 9, 14), {"recovery": "coloring", "estimate": "whitening"}),
    "switchable": ((5, 0, 19), {"kind": SwitchableWhitening}),
    "group": ((5, 19), {}),
    "compiled": ((5, 19), {"iterations": 1}),
    "penalty": ((5, 0, 19), {"method": "zca"}),
    # In float32 the fused passes run, and second derivatives must fall back in every process alike.
    "penalty in float32": ((5, 0, 19), {}),
}


class Network(nn.Module):
    def __init__(self, kind=BatchWhitening, **arguments):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Conv1d(3, 6, 1, bias=False)
        self.norm = kind(6, group_size=4, **arguments)
        nn.init.normal_(self.norm.weight)

    def forward(self, x, mask):
        return self.norm(self.first(x) + self.first(x.roll(1, 2)).sin() + 100, mask).tanh()


def train(name, model, rows, scale=1):
    """Two steps. DistributedDataParallel averages gradients, which ``scale`` makes a sum."""
    generator, dtype = torch.Generator().manual_seed(1), next(model.parameters()).dtype
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for _ in range(2):
        x, dy = (torch.randn(24, n, 5, generator=generator).to(dtype)[rows] for n in (3, 6))
        mask = (torch.rand(24, 5, generator=generator) < 0.8)[rows] if name == "masked" else None
        loss = ((y := model(x.requires_grad_(), mask)) * dy).sum()
        if name.startswith("penalty"):
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() / 100
        optimizer.zero_grad()
        (scale * loss).backward()
        optimizer.step()
    return y.detach(), x.grad / scale, list(model.state_dict().values())


def sharded():
    """What FSDP's two versions make of a module, in every process."""
    mesh = init_device_mesh("cpu", (3,))
    coloring = fsdp.fully_shard(BatchWhitening(7, recovery="coloring", device="meta"), mesh=mesh)
    coloring.to_empty(device="cpu").reset_parameters()

    old = fsdp.fully_shard(BatchWhitening(6, method="itn"), mesh=mesh)
    state = torch.load(oracle.DATA / "defaults/torch_states.pt")["batch"]
    set_model_state_dict(old, dict(state), options=StateDictOptions(full_state_dict=True))
    new = fsdp.fully_shard(BatchWhitening(6), mesh=mesh)
    set_model_state_dict(new, get_model_state_dict(new))
    with pytest.raises(RuntimeError, match="method='itn'"):
        set_model_state_dict(new, dict(state), options=StateDictOptions(full_state_dict=True))

    torch.manual_seed(0)
    x = (torch.randn(200, 1) + torch.randn(200, 8) / 20).bfloat16()
    (norm := BatchWhitening(8, momentum=1.0, method="zca"))(x)
    precision = fsdp.MixedPrecision(torch.bfloat16, buffer_dtype=torch.bfloat16)
    mixed = fsdp.FullyShardedDataParallel(
        nn.Sequential(norm).eval(), mixed_precision=precision, device_id=torch.device("cpu")
    )
    return {
        "coloring": coloring.weight.full_tensor().detach(),
        "means": (old.running_mean, state["running_mean"]),
        "mixed": (x.float(), mixed(x).detach().float(), norm.running_covariance),
    }


def work(rank, folder):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", (folder / "store").as_uri(), None, 3, rank)
    pair, results = distributed.new_group([0, 1]), {}
    for name, (sizes, arguments) in CASES.items():
        if rank < len(sizes):
            group = pair if len(sizes) == 2 else None
            model = copy.deepcopy(Network(synchronized=True, process_group=group, **arguments))
            if name == "compiled":
                model.compile(fullgraph=True, backend="aot_eager")
            rows = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))
            model = model if "float32" in name else model.double()
            parallel = DistributedDataParallel(model, process_group=group)
            results[name] = train(name, parallel, rows, len(sizes))
    results |= sharded()
    if rank == 0:
        # None of these may wait for the other processes.
        x = torch.randn(30, 4)
        results["alone"] = x, BatchWhitening(4)(x).detach()
        BatchWhitening(4, synchronized=True).eval()(x)
        new = convert(nn.Sequential(nn.SyncBatchNorm(4, process_group=pair)), data=x)[0]
        results["converted"] = new.synchronized, new.process_group is pair
    torch.save(results, folder / f"{rank}.pt")
    distributed.barrier()
    distributed.destroy_process_group()


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    torch.multiprocessing.spawn(work, (folder,), 3)
    return [torch.load(folder / f"{rank}.pt") for rank in range(3)]


@pytest.mark.parametrize("name", CASES)
def test_shards_give_what_one_device_does(results, name):
    sizes, arguments = CASES[name]
    ys, dxs, states = zip(*(each[name] for each in results[: len(sizes)]), strict=True)
    y, dx, state = train(name, Network(**arguments).double(), slice(None))
    tolerance = 1e-3 if "float32" in name else 1e-9
    assert_close(torch.cat(ys), y, tolerance)
    assert_close(torch.cat(dxs), dx, tolerance)
    for each in states:
        for pair in zip(each, state, strict=True):
            assert_close(*pair, tolerance)


def test_an_unsynchronized_module_goes_by_its_own_batch(results):
    x, y = results[0]["alone"]
    assert_close(y, oracle.layer(x, "itn-cor", epsilon=1e-5), 1e-4)


def test_convert_carries_the_process_group(results):
    assert results[0]["converted"] == (True, True)


def test_a_sharded_coloring_starts_as_the_identity(results):
    assert torch.equal(results[0]["coloring"], torch.eye(7))


def test_a_sharded_module_with_the_old_method_loads_an_old_state(results):
    assert [torch.equal(*each["means"]) for each in results] == [True] * 3


def test_mixed_precision_leaves_the_statistics_wide(results):
    x, y, covariance = results[0]["mixed"]
    assert covariance.dtype == torch.float32
    assert_close(y, oracle.layer(x, "zca"), 1e-2)
