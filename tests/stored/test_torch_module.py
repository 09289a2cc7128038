"""What the PyTorch module stored still gives its recorded outputs."""

import torch

import bwref.torch
from tests.stored.modules import EXPECTED, FOLDER, each_stored
from tests.support.oracle import assert_close


@each_stored
def test_a_state_dict(name, settings):
    module = bwref.torch.BatchWhitening(10, **settings).eval()
    module.load_state_dict(torch.load(FOLDER / f"{name}.pt"))
    assert_close(module(torch.tensor(EXPECTED["x"])).detach(), EXPECTED[f"torch-{name}"], 1e-5)
    assert module.num_batches_tracked == 6


def test_a_pickled_module_infers_and_trains():
    module, x = torch.load(FOLDER / "module.pt", weights_only=False), torch.tensor(EXPECTED["x"])
    assert_close(module(x).detach(), EXPECTED["torch-whitening-coloring"], 1e-5)
    assert_close(bwref.torch.freeze(module)(x).detach(), EXPECTED["torch-whitening-coloring"], 1e-5)
    module.train()(x)
    assert module.num_batches_tracked == 7
