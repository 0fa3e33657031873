"""Prints pip constraints that hold each requirement to the lowest version that we declare."""

import re
import tomllib
from pathlib import Path

EXTRAS = ("cluster", "kernels", "onnx", "torch")

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in project["dependencies"] + [one for name in EXTRAS for one in extras[name]]:
    name, floor = re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement).groups()
    if name != "torch":  # an older one is a CUDA build of several GB
        print(f"{name}=={floor}")
