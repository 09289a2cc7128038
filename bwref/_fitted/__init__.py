"""Whitening a data set: one pass makes a summary, which is solved for a transform.

Products with the samples run in their own library and on their own device. What is kept of them,
and all that is derived from that, is NumPy in float64: it is as accurate where a device has no
float64, and can be stored and read without the framework.
"""
