"""What ``from_pretrained`` of transformers 5 does to one module, without that package."""

import torch
from torch import nn


def from_pretrained(module, state, monkeypatch):
    """Load ``state`` into a module on the meta device, with the guide's ``_init_weights``."""
    own = module.state_dict(keep_vars=True)
    for name in sorted(own, key=lambda name: name not in state):
        value = state.get(name, torch.full_like(own[name], 77, device="cpu"))
        value = nn.Parameter(value) if isinstance(own[name], nn.Parameter) else value.clone()
        value._is_hf_initialized = name in state
        setattr(module, name, value)

    def sparing(init):
        return lambda x, *args: x if x._is_hf_initialized else init(x, *args)

    with monkeypatch.context() as patch:
        for name in ("zeros_", "ones_", "eye_", "constant_"):
            patch.setattr(nn.init, name, sparing(getattr(nn.init, name)))
        module.reset_parameters()
    return module.eval()
