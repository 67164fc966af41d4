"""A host whose name does not resolve, as on many Macs, and a host with a GPU."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, flags, metrics
from launching import short_run

# Torch looks names up from C++, so the mock takes the place of two of the C library's functions.
# It refuses the host's name without asking anyone, and notes that it was wanted.
MOCK = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int gethostname(char *name, size_t size) {
    snprintf(name, size, "nameless");
    return 0;
}

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    if (name && strcmp(name, "localhost") && strcmp(name, "127.0.0.1") && strcmp(name, "::1")) {
        fclose(fopen(getenv("LOOKED_UP"), "w"));
        return EAI_NONAME;
    }
    __typeof__(getaddrinfo) *real = dlsym(RTLD_NEXT, "getaddrinfo");
    return real(name, service, hints, found);
}
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
VISIBLE_DEVICES = os.environ.get("CUDA_VISIBLE_DEVICES")  # before any test has begun


@pytest.fixture
def nameless(tmp_path):
    """The environment of a process on such a host."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    (tmp_path / "mock.c").write_text(MOCK)
    subprocess.run(
        ["cc", "-shared", "-fPIC", "mock.c", "-o", "mock.so", "-ldl"], cwd=tmp_path, check=True
    )
    mock = {"LD_PRELOAD": f"{tmp_path}/mock.so", "LOOKED_UP": f"{tmp_path}/looked-up"}
    return os.environ | mock


def run(command, settings, env):
    words = [*command, *flags(settings)]
    done = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert len(metrics(settings["output_dir"])) == settings["max_steps"]


def test_plain_python_never_looks_the_name_up(nameless, request, tmp_path):
    run([sys.executable, "grpo.py"], short_run("grpo", request), nameless)
    assert not (tmp_path / "looked-up").exists()


@pytest.mark.slow
def test_nor_do_the_ranks_of_zeros_demo(nameless, tmp_path):
    short = {"output_dir": tmp_path / "run", "max_steps": 2, "stage": 1, "eval_size": 2}
    run([sys.executable, "zero.py"], short, nameless)
    assert not (tmp_path / "looked-up").exists()


@pytest.mark.slow
def test_torchrun_starts_if_it_is_given_its_address(nameless, request, tmp_path):
    options = ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    run([*TORCHRUN, *options, "grpo.py"], short_run("grpo", request), nameless)
    assert (tmp_path / "looked-up").exists()  # so the mock was at work


def test_an_ordinary_test_and_its_subprocesses_see_no_gpu():
    assert not torch.cuda.is_available()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1"


@pytest.mark.gpu
def test_a_gpu_test_sees_what_the_machine_has():
    assert torch.cuda.is_available.__module__ == "torch.cuda"
    assert os.environ.get("CUDA_VISIBLE_DEVICES") == VISIBLE_DEVICES
