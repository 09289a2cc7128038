"""convert, recalibrate and freeze for PyTorch: the shared tools, on a tree of modules."""
