"""Models from the hub: served, missing, gated, and out of reach."""

import shutil
import socket
import threading
from functools import partial
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import torch
from helpers import run_script

import common
from plumbing import pretrained
from plumbing.models.hub import _is_out_of_reach

COMMIT = "0" * 40
REFUSALS = {"missing": (404, "RepoNotFound"), "gated": (401, "GatedRepo")}


def point_at(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    for name, fixed in [
        ("hf_hub_url", dict(endpoint=endpoint)),
        ("hf_hub_download", dict(endpoint=endpoint, token=False)),
        ("get_hf_file_metadata", dict(token=False)),
    ]:
        monkeypatch.setattr(huggingface_hub, name, partial(getattr(huggingface_hub, name), **fixed))
    _is_out_of_reach.cache_clear()


def put_in_cache(folder, cache, name):
    """As a download of the whole repository leaves it, with no note of the files that it lacks."""
    cached = cache / f"models--a--{name}"
    shutil.copytree(folder, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    """A mirror that serves `tiny`'s files by name, as a/tiny, and answers nothing else.

    It fails for the files whose names are put in the set that this gives.
    """
    failing = set()

    class Mirror(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name, file = self.path.split("/")[2], Path(tiny, self.path.split("/")[-1])
            found = (200, "") if file.exists() else (404, "EntryNotFound")
            status, code = (503, "") if file.name in failing else REFUSALS.get(name, found)
            body = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "Content-Length": len(body)}
            for key, value in (headers | {"ETag": sha1(body).hexdigest()}).items():
                self.send_header(key, value)
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever).start()
        point_at(server.server_port, monkeypatch)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        yield failing
        server.shutdown()
    _is_out_of_reach.cache_clear()


def test_a_model_comes_from_a_mirror_that_lists_nothing(hub, tiny):
    (fetched, _), (local, _) = pretrained.load("a/tiny"), pretrained.load(tiny)
    torch.testing.assert_close(fetched.state_dict(), local.state_dict())


@pytest.mark.parametrize(("name", "cause"), [("missing", "Not Found"), ("gated", "gated repo")])
def test_a_refusal_is_named(hub, name, cause):
    with pytest.raises(common.UserError, match=f"model a/{name}: no such folder.*{cause}"):
        pretrained.load(f"a/{name}")


@pytest.mark.parametrize("file", ["tokenizer_config.json", "chat_template.jinja"])
def test_a_file_that_the_hub_fails_to_serve_is_not_taken_for_absent(hub, file):
    hub.add(file)
    with pytest.raises(common.UserError, match=f"did not give {file}.*503"):
        pretrained.load("a/tiny")

    hub.clear()
    _, first = pretrained.load("a/tiny")
    hub.add(file)  # the cache now has the file, or knows that there is none
    assert pretrained.load("a/tiny")[1].settings == first.settings


def test_offline_a_cached_model_loads_and_another_is_named(tiny, sums, tmp_path):
    put_in_cache(tiny, tmp_path, "cached")
    offline = dict(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    settings = dict(data=sums, max_steps=0, output_dir=tmp_path / "run")
    refused = run_script("lora.py", settings | {"model": "a/other"}, **offline)
    assert "model a/other" in refused.stderr and "connection" in refused.stderr
    assert run_script("lora.py", settings | {"model": "a/cached"}, **offline).returncode == 0


@pytest.mark.parametrize("has_network", [True, False])
def test_a_cached_model_loads_with_no_token_or_network_and_no_retry(
    hub, tiny, tmp_path, monkeypatch, has_network
):
    put_in_cache(tiny, tmp_path, "gated")
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    with socket.socket() as deaf:  # a port of our own, on which nothing listens
        deaf.bind(("127.0.0.1", 0))
        if not has_network:
            point_at(deaf.getsockname()[1], monkeypatch)
        cached, _ = pretrained.load("a/gated")
    torch.testing.assert_close(cached.state_dict(), pretrained.load(tiny)[0].state_dict())
    assert not waits


def test_a_reward_model_comes_from_the_hub(hub, tiny, tmp_path):
    body, tokenizer = pretrained.load(tiny)
    head = {"weight": torch.randn(1, 16), "bias": torch.randn(1)}
    pretrained.save_reward_model(body, head, tokenizer, tmp_path / "reward")
    put_in_cache(tmp_path / "reward", tmp_path, "gated")
    torch.testing.assert_close(pretrained.load_reward_model("a/gated")[1], head)
    with pytest.raises(common.UserError, match="a/tiny holds no trained reward model.*neither"):
        pretrained.load_reward_model("a/tiny")
