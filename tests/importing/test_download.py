"""Downloads, by the real Hub client from a server on the loopback interface."""

import hashlib
import json
import logging
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants
from transformers import GPT2Tokenizer

import interp as ip
from tests.importing.test_gpt2 import TOKENS, gpt2

NAME, COMMIT = "hf://owner/model", "a" * 40
TIMEOUT_SECONDS = 0.05


class HubHandler(BaseHTTPRequestHandler):
    """Serves `server.files`. `server.failures` maps a file name to "reset" or "timeout"."""

    def do_HEAD(self):
        self.send_headers()

    def do_GET(self):
        name, content = self.send_headers()
        failure = self.server.failures.get(name)
        self.wfile.write(content[: len(content) // 2] if failure else content)
        if failure == "timeout":
            self.rfile.read(1)  # returns when the client disconnects

    def send_headers(self):
        name, files = self.path.partition("?")[0].rpartition("/")[2], self.server.files
        if "/tree/" in self.path:
            name = "tree"
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": compute_hash(content)}
                for path, content in files.items()
            ]
            files = {name: json.dumps(entries).encode()}
        content = files[name]
        self.send_response(200)
        self.send_header("Content-Length", len(content))
        self.send_header("ETag", compute_hash(content))
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("X-HF-Warning", f"{self.server.server_port}; Please set a token.")
        self.end_headers()
        return name, content

    def log_message(self, *arguments):
        pass


def compute_hash(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(scope="module")
def model_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    gpt2().save_pretrained(directory)
    GPT2Tokenizer(vocab={"<|endoftext|>": 0, "a": 1}, merges=[]).save_pretrained(directory)
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def server(model_files, monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files, server.failures = model_files, {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": template,
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_ETAG_TIMEOUT": constants.DEFAULT_ETAG_TIMEOUT,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
        yield server
        server.shutdown()


def test_a_download_logs_no_warning(server, monkeypatch, recwarn):
    logger, records = logging.getLogger("huggingface_hub"), []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    monkeypatch.setattr(logger, "handlers", [handler])
    assert ip.import_model(NAME).tokenizer is not None
    assert records == [] and list(recwarn) == []
    assert logger.level == logging.WARNING


def test_a_timeout_too_large_for_the_operating_system_is_accepted(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**10)
    assert ip.import_model(NAME).tokenizer is not None


@pytest.mark.parametrize(
    ("name", "failure"),
    [
        ("config.json", "reset"),
        ("tree", "reset"),
        ("tokenizer.json", "reset"),
        ("model.safetensors", "reset"),
        ("model.safetensors", "timeout"),
    ],
)
def test_a_dropped_download_raises_and_can_be_repeated(server, monkeypatch, name, failure):
    server.failures[name] = failure
    with monkeypatch.context() as patch:
        if failure == "timeout":
            patch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", TIMEOUT_SECONDS)
        with pytest.raises(ConnectionError, match="Cannot download owner/model"):
            ip.import_model(NAME)
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ConnectionError, match="Cannot download owner/model"):
            ip.import_model(NAME)
    server.failures.clear()
    expected = ip.import_model(gpt2())(TOKENS)
    assert ip.import_model(NAME)(TOKENS).equal(expected)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert ip.import_model(NAME).tokenizer is not None
