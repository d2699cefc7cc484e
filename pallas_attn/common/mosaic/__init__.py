"""What our Mosaic GPU kernels share. Only `mosaic` implementations import this package."""
