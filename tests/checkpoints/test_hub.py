"""The real hub client against a stand-in hub on the loopback interface."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from tiny_models import edit_json, write_tiny_model
from tiny_quantised import tiny_gguf, write_gguf, write_tiny_mlx

import truetile
from truetile.checkpoints.gguf.names import pick
from truetile.checkpoints.hub import _bar_class
from truetile.errors import CheckpointError, UnsupportedError

pytestmark = pytest.mark.usefixtures("references")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, name = self.server, re.sub(r".*/resolve/\w+/", "", self.path)
        listing = self.path.startswith("/api/models/")
        status, code = hub.refusals.get(name) or hub.refusals.get("*") or (200, None)
        files = {path.relative_to(hub.folder).as_posix(): path for path in hub.folder.rglob("*.*")}
        if status == 200 and not listing and name not in files:
            status, code = 404, hub.absent_code
        data = files[name].read_bytes() if status == 200 and not listing else b""
        if status == 200 and listing:
            siblings = [{"rfilename": name} for name in files]
            data = json.dumps({"id": "owner/name", "sha": "a" * 40, "siblings": siblings}).encode()
        self.send_response(status)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(data).hexdigest(), "Content-Length": len(data)}
        for header, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            hub.downloads += [name] if status == 200 and not listing else []
            self.wfile.write(data)

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folder, server.absent_code = write_tiny_model(tmp_path / "repository", shards=2), "EntryNotFound"
    server.refusals, server.downloads = {}, []
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)  # between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def reply(model="owner/name", **options):
    return truetile.load(model, device="cpu", **options).generate("hi", max_tokens=3)


@pytest.mark.parametrize("absent_code", ["EntryNotFound", None])
def test_only_the_needed_files_are_downloaded_and_only_once(hub, monkeypatch, absent_code):
    hub.absent_code, needed, stages = absent_code, sorted(path.name for path in hub.folder.iterdir()), {}
    (hub.folder / "consolidated.safetensors").write_text("another copy of the weights")
    expected = reply(hub.folder)
    assert reply(progress=lambda stage, *counts: stages.update({stage: counts})) == expected
    for name in needed:
        assert stages[f"downloading {name}"] == ((hub.folder / name).stat().st_size,) * 2
    assert reply() == expected
    hub.refusals["*"] = (503, None)
    assert reply() == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reply() == expected
    assert sorted(hub.downloads) == needed


def test_an_unsupported_model_costs_only_its_config(hub):
    edit_json(hub.folder / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(UnsupportedError, match="quantization_config"):
        reply()
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("name", "refusal", "cause"),
    [
        ("*", (403, None), r"refused access \(HTTP 403\)"),
        ("*", (401, "RepoNotFound"), "no folder or public repository"),
        ("*", (404, None), "HTTP 404"),
        ("*", (503, None), "HTTP 503"),
        ("*", (404, "EntryNotFound"), "no such file"),
        ("tokenizer.json", (403, "GatedRepo"), "gated"),
        ("tokenizer_config.json", (500, None), "HTTP 500"),
        ("model-00002-of-00002.safetensors", (403, None), "00002.safetensors.*HTTP 403"),
    ],
)
def test_a_refusal_names_its_cause(hub, name, refusal, cause):
    hub.refusals[name] = refusal
    with pytest.raises(CheckpointError, match=f"^cannot fetch.*{cause}.*$"):
        reply()


def test_offline_with_nothing_cached(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE is set"):
        reply()


def test_a_tag_downloads_only_its_own_shards_and_only_once(hub, tmp_path, monkeypatch):
    model = tiny_gguf(tmp_path)
    (hub.folder / "Q8_0").mkdir()
    write_gguf(hub.folder / "Q8_0" / "tiny-Q8_0.gguf", *model, split_max_tensors=11)
    write_gguf(hub.folder / "tiny-Q4_0.gguf", model[0] | {"tokenizer.ggml.pre": "new"}, model[1], split_max_tensors=11)
    expected = reply(tmp_path)
    assert reply("owner/name:q8_0") == reply("owner/name:Q8_0") == expected
    with pytest.raises(UnsupportedError, match="pre-tokenizer 'new'"):
        reply("owner/name:Q4_0")
    with pytest.raises(CheckpointError, match=r"no GGUF files tagged Q6_K.*tiny-Q4_0"):
        reply("owner/name:Q6_K")
    hub.refusals["*"] = (503, None)
    assert reply("owner/name:Q8_0") == expected
    with pytest.raises(CheckpointError, match="HTTP 503"):
        reply("owner/name:Q6_K")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert reply("owner/name:Q8_0") == expected
    with pytest.raises(CheckpointError, match="HF_HUB_OFFLINE is set"):
        reply("owner/name:Q6_K")
    shards = [f"Q8_0/tiny-Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert hub.downloads == [*shards, "tiny-Q4_0-00001-of-00002.gguf"]


def test_which_file_a_tag_means():
    meant = {
        "Q4_0": "m.Q4_0.gguf",
        "f16": "m-F16.gguf",
        "BF16": "m-BF16.gguf",
        "Q2_K": "m-q2_k.gguf",
        "Q2_K_L": "m-Q2_K_L-imat.gguf",
        "UD-Q6_K": "m-UD-Q6_K.gguf",
        "m-Q6_K.gguf": "m-Q6_K.gguf",
    }
    names = [*meant.values(), "m.Q4_0_4_4.gguf", "m-IQ4_0.gguf", "mmproj-F16.gguf", "m-q2_k-00001-of-00002.gguf"]
    assert {tag: pick("owner/name", names, tag) for tag in meant} == meant
    with pytest.raises(CheckpointError, match=r"2 GGUF files tagged Q6_K.*'m-Q6_K.gguf', 'm-UD-Q6_K.gguf'$"):
        pick("owner/name", names, "Q6_K")
    with pytest.raises(CheckpointError, match="no GGUF files: drop :Q6_K"):
        pick("owner/name", ["config.json", "../m-Q6_K.gguf"], "Q6_K")


def test_an_mlx_repository(hub, tmp_path):
    hub.folder = write_tiny_mlx(tmp_path / "mlx", tmp_path, {})
    assert reply() == reply(tmp_path)


def test_xet_downloads_report_one_rising_count():
    xet = pytest.importorskip("huggingface_hub.utils._xet_progress_reporting")
    counts = []
    bar = _bar_class("stage", lambda stage, done, total: counts.append((done, total)))
    with xet.XetDownloadProgressReporter(reconstruction_desc="", total=100, log_level=0, tqdm_class=bar) as reporter:
        for received, written in ((30, 0), (80, 50), (90, 100)):
            rates = {"total_bytes_completion_rate": 1.0, "total_transfer_bytes_completion_rate": 1.0}
            sizes = {"total_bytes_completed": written, "total_transfer_bytes_completed": received, "total_bytes": 100}
            reporter.update_progress(SimpleNamespace(**rates, **sizes))
    assert counts == sorted(counts) and (counts[0], counts[-1]) == ((30, 100), (100, 100))
