"""Triton kernels for the work around a layer's op, most of all when it decodes. They take arrays, and use no Flax.

A decoded token needs so little arithmetic that the number of launches decides its time. Each kernel here replaces up
to a dozen of XLA's.
"""
