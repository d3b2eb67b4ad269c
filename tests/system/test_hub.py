import hashlib
import http.server
import json
import threading

import pytest

from minillm import UsageError, load
from minillm.system.hub import fetch


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The files of a mock hub on loopback. With `down` among them it drops connections, and with `gated` it refuses."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            if "down" in files:
                return b""
            if (fault := files.get(self.path.rsplit("/", 1)[1])) in ("lost", 403):
                return b"" if fault == "lost" else self.send_error(fault) or b""
            content, code = files.get(self.path.rsplit("/", 1)[1]), "GatedRepo" if "gated" in files else "EntryNotFound"
            self.send_response(401 if "gated" in files else 200 if content else 404)
            headers = {
                "X-Repo-Commit": hashlib.sha1(repr(files).encode()).hexdigest(),
                "Content-Length": len(content or b""),
            }
            headers |= {"ETag": hashlib.sha1(content).hexdigest()} if content else {"X-Error-Code": code}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            return content or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings = dict(ENDPOINT=address, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path / "hub"))
        for name, value in (settings | dict(HF_HUB_OFFLINE=False, HF_HUB_DISABLE_TELEMETRY=True)).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        yield files
        server.shutdown()


def test_hub_files_refresh_appear_and_stay_when_it_is_out_of_reach(hub):
    hub["a.json"] = b"1"
    assert (fetch("me/model", "a.json").read_bytes(), fetch("me/model", "b.json")) == (b"1", None)
    hub |= {"a.json": b"2", "b.json": b"3"}
    assert [json.loads(fetch("me/model", name).read_bytes()) for name in ("b.json", "a.json")] == [3, 2]
    assert fetch("me/model", "c.json", optional=True) is None
    hub["down"] = True
    assert (fetch("me/model", "a.json").read_bytes(), fetch("me/model", "c.json", optional=True)) == (b"2", None)


def test_a_gated_model_says_how_to_log_in(hub):
    hub["gated"] = True
    with pytest.raises(UsageError, match="gated.*hf auth login"):
        load("me/closed")


@pytest.mark.parametrize("fault", [403, "lost"])
def test_a_file_that_the_hub_fails_to_serve_is_not_taken_for_absent(hub, fault, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    hub |= {"config.json": b"{}", "chat_template.jinja": fault}
    with pytest.raises(UsageError, match="Cannot get chat_template.jinja"):
        fetch("me/model", "chat_template.jinja", optional=True)


def test_an_adapter_is_refused_with_its_base_or_without(hub):
    for name in "adapter_config.json", "config.json":
        hub[name] = b'{"a": 1}'
        with pytest.raises(UsageError, match="adapter.*Merge it"):
            load("me/tuned")
