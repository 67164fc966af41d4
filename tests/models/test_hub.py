"""Models from the hub: served, missing, gated, and out of reach."""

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

COMMIT = "0" * 40
REFUSALS = {"missing": (404, "RepoNotFound"), "gated": (401, "GatedRepo")}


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
        local = dict(endpoint=f"http://127.0.0.1:{server.server_port}", cache_dir=tmp_path)
        download = partial(huggingface_hub.hf_hub_download, **local, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
        yield failing
        server.shutdown()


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
    cached = tmp_path / "models--a--cached"
    pretrained.save(*pretrained.load(tiny), cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    offline = dict(HF_HUB_OFFLINE="1", HF_HUB_CACHE=str(tmp_path))
    settings = dict(data=sums, max_steps=0, output_dir=tmp_path / "run")
    refused = run_script("lora.py", settings | {"model": "a/other"}, **offline)
    assert "model a/other" in refused.stderr and "connection" in refused.stderr
    assert run_script("lora.py", settings | {"model": "a/cached"}, **offline).returncode == 0
