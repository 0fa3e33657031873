"""Triton on the simulated device. Importing a module imports Triton."""
