"""Whitening against a tuned batch norm on CIFAR-10, in accuracy for seconds of `fit`."""
