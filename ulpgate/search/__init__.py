"""Chooses inputs where they cannot all be run. It is seeded, and proves nothing."""
