"""Running a layer on PyTorch, eagerly."""

import torch

VERSION = f"PyTorch {torch.__version__}"
GPU = torch.cuda.get_device_name() if torch.cuda.is_available() else None


def compiled(function, mode, *arguments):
    """A function of no arguments that returns when ``function(*arguments)`` has been computed."""

    def run():
        result = function(*arguments)
        if GPU:
            torch.cuda.synchronize()
        return result

    return run


def training(layer, mode, x, dy):
    def step(x):
        y = layer(x, training=True)
        return y, torch.autograd.grad(y, [x, *(w.value for w in layer.trainable_weights)], dy)

    return compiled(step, mode, x.detach().requires_grad_())


def train_step(model, mode, x, labels):
    return compiled(model.train_step, mode, (x, labels))


def inference(layer, mode, x):
    return compiled(torch.no_grad()(layer), mode, x)


def saved_entries(layer, x):
    """The entries in the storages that autograd keeps alive for as long as the output."""
    storages = {}

    def pack(tensor):
        storage = tensor.untyped_storage()
        storages[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        layer(x.detach().requires_grad_(), training=True)
    return sum(storage.nbytes() for storage in storages.values()) // x.element_size()


def peak_gpu_bytes(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    function()
    return torch.cuda.max_memory_allocated() - before
