"""Lane programs: the small language that both the CPU and the GPU executor compile."""
