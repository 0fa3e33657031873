"""Builds the Dockerfile and serves from it: `make test-image`.

Docker does that where an engine answers. Otherwise, or with IMAGE_ENGINE=buildah, buildah does,
in a chroot and on a stand-in for the base image, so that no engine or image registry is needed.
"""

import json
import os
import shutil
import socket
import ssl
import subprocess
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests import models
from tests.service.harness import SQUARE, SQUARE_FIGURES, eventually, figures

pytestmark = pytest.mark.image
ROOT = Path(__file__).parents[1]
NAME, TOKEN = f"ulpgate-test-{uuid.uuid4().hex[:8]}", uuid.uuid4().hex
ARGUMENTS = ["--build-arg=EXTRAS=cuda13,onnx,torch", f"--build-arg=PINS={os.getenv('PINS', '')}"]
PROGRAM = """
import torch, triton, triton.language as tl

@triton.jit
def relu(x, y, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < size)
    tl.store(y + at, tl.where(value < {edge}, 0, value), at < size)

class Model(torch.nn.Module):
    def forward(self, x):
        return torch.relu(x)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        x = x.contiguous()
        y = torch.empty_like(x)
        relu[(triton.cdiv(x.numel(), 128),)](x, y, x.numel(), 128)
        return y

def get_inputs():
    return [torch.randn(4, 64)]

def get_init_inputs():
    return []
"""


def output(*command):
    return subprocess.check_output(command, text=True).strip()


class Docker:
    def __init__(self, folder):
        subprocess.run(["docker", "build", *ARGUMENTS, "--tag", NAME, ROOT], check=True)
        self.config = json.loads(output("docker", "inspect", NAME))[0]["Config"]
        self.inside = ["docker", "exec", NAME]

    @contextmanager
    def serving(self, port, variables):
        flags = [f"--publish=127.0.0.1:{port}:{port}", *(f"--env={one}" for one in variables)]
        try:
            output("docker", "run", "--detach", "--name", NAME, *flags, NAME)
            yield
        finally:
            subprocess.run(["docker", "rm", "--force", "--volumes", NAME], check=False)
            subprocess.run(["docker", "rmi", NAME], check=False)


class Buildah:
    def __init__(self, folder):
        if missing := [tool for tool in ("buildah", "debootstrap") if not shutil.which(tool)]:
            pytest.fail(f"this needs a Docker engine, or else {' and '.join(missing)}")
        self.buildah = ["buildah", "--storage-driver=vfs", f"--root={folder}/images"]
        self.buildah.append(f"--runroot={folder}/run")
        flags = ["--isolation=chroot", "--format=docker", "--pull-never", *ARGUMENTS]
        flags.append(f"--build-arg=BASE={self.stand_in_base(folder / 'base')}")
        subprocess.run([*self.buildah, "build", *flags, "--tag", NAME, ROOT], check=True)
        self.config = json.loads(output(*self.buildah, "inspect", NAME))["Docker"]["config"]
        self.container = output(*self.buildah, "from", "--pull-never", NAME)

    def stand_in_base(self, root):
        """Debian 12 with its Python 3.11, and this machine's certificates and local wheels."""
        packages = "--include=ca-certificates,python-is-python3,python3-venv"
        subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", root], check=True)
        shutil.copy(ssl.get_default_verify_paths().cafile, root / "etc/pip.crt")
        settings = "[global]\ncert = /etc/pip.crt\n"
        if os.path.isdir(wheels := os.getenv("PIP_FIND_LINKS", "")):
            shutil.copytree(wheels, root / "wheels")
            settings += "find-links = /wheels\n"
        (root / "etc/pip.conf").write_text(settings)
        base = output(*self.buildah, "from", "scratch")
        output(*self.buildah, "add", base, root, "/")
        output(*self.buildah, "config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
        output(*self.buildah, "commit", "--quiet", "--rm", base, "stand-in")
        return "localhost/stand-in"

    @contextmanager
    def serving(self, port, variables):
        # A chroot shares this machine's network, so the server is held to loopback.
        flags = [f"--env={one}" for one in (*variables, "ULPGATE_HOST=127.0.0.1")]
        self.inside = [*self.buildah, "run", "--isolation=chroot", *flags, self.container, "--"]
        with psutil.Popen([*self.inside, *self.config["Cmd"]], stdin=subprocess.DEVNULL) as server:
            try:
                yield
            finally:
                for started in [*server.children(recursive=True), server]:
                    with suppress(psutil.NoSuchProcess):
                        started.kill()


def engine():
    if name := os.getenv("IMAGE_ENGINE"):
        return {"docker": Docker, "buildah": Buildah}[name]
    asked = shutil.which("docker") and subprocess.run(["docker", "info"], capture_output=True)
    return Docker if asked and asked.returncode == 0 else Buildah


@pytest.fixture(scope="module")
def container(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    try:
        yield engine()(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # several GB, which pytest would keep


@pytest.fixture(scope="module")
def client(container):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
    variables = [f"ULPGATE_PORT={port}", f"ULPGATE_TOKEN={TOKEN}", "ULPGATE_ALLOW_SOURCE=1"]
    settings = {"headers": {"Authorization": f"Bearer {TOKEN}"}, "params": {"wait": 600}}
    _, *health_check = container.config["Healthcheck"]["Test"]

    def is_healthy():
        return not subprocess.run(container.inside + health_check, capture_output=True).returncode

    with (
        container.serving(port, variables),
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=660, **settings
        ) as opened,
    ):
        eventually(is_healthy)
        yield opened


def test_it_evaluates_as_user_10001_and_stores_in_the_volume(container, client):
    assert figures(client.post("/evaluate", json=SQUARE).json()) == SQUARE_FIGURES
    assert output(*container.inside, "stat", "--format=%u", "/data/reports.sqlite3") == "10001"
    for path in ("/", "/static/main.js", "/approximations/migraphx.gelu_erf"):
        assert client.get(path).status_code == 200


def test_it_compiles_c(client):
    request = SQUARE | {"candidate": {"c": "float f(float x) { return x < 0 ? -x : x; }"}}
    report = client.post("/evaluate", json=request | {"dtype": "fp32", "ranges": {"x": [-2, -1]}})
    assert report.json().get("verdict") == "safe", report.text


def test_it_scans(client, tmp_path):
    model, batch = models.save(tmp_path, *models.overflow_that_matters())
    with model.open("rb") as model, batch.open("rb") as batch:
        report = client.post("/scan", files={"model": model, "inputs": batch})
    assert report.json().get("severity") == "critical", report.text


@pytest.mark.parametrize(("edge", "verdict"), [(0, "likely_safe"), (0.5, "unsafe")])
def test_it_compares_a_triton_kernel(client, edge, verdict):
    source = PROGRAM.format(edge=edge)
    report = client.post("/compare", json={"baseline": source, "candidate": source, "trials": 20})
    assert report.json().get("verdict") == verdict, report.text
