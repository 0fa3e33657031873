"""PyTorch: host tensors as a device's, traces and weights. Importing a module imports PyTorch."""
