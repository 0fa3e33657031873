"""The CUDA executor: lane programs to CUDA source, NVRTC and CuPy. Nothing here is public."""
