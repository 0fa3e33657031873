"""Judges a tensor program against its PyTorch baseline. Importing a module imports PyTorch."""
