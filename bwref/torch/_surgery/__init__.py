"""The model tools for PyTorch: the shared logic, on a tree of modules."""
