import io
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from clickloom_models.errors import ClickloomError
from clickloom_workers.maintenance.backup_store import open_backup_store
from clickloom_workers.reading.inputs import require_escaped_secret
from tests.workers.reading.samples import impression, lines, read


@pytest.fixture
def export(tmp_path):
    names = ["day=1/a.jsonl", "day=1/b.json", "day=2/deep/c.jsonl", "d[1].jsonl"]
    for number, name in enumerate([*names, "_SUCCESS", "day=1/.a.crc", "README.md", "_tmp/e"]):
        path = tmp_path / "export" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(lines([impression(number)]))
    return tmp_path / "export"


@pytest.mark.parametrize("scheme", ["", "file://"])
@pytest.mark.parametrize(
    ("pattern", "numbers"),
    [
        ("", "0123"),
        ("day=*", "012"),
        ("*/*.jsonl", "0"),
        ("**/*.jsonl", "023"),
        ("day=1/b.json", "1"),
    ],
)
def test_folders_and_globs_give_their_data_files(export, scheme, pattern, numbers):
    outcome = read(export.parent, f"{scheme}{export}/{pattern}")
    assert outcome.column("impression_id") == [f"i{number}" for number in numbers]


def test_name_that_looks_like_a_glob_is_first_a_name(export):
    assert read(export, "d[1].jsonl").column("impression_id") == ["i3"]


def test_standard_input_is_known_by_its_content_too(export, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines([impression(3)]))))
    outcome = read(export, "-", "d[1].jsonl")
    assert (outcome.column("impression_id"), len(outcome.skipped)) == (["i3"], 1)


class OneObject(BaseHTTPRequestHandler):
    """The part of S3 that serves /logs/events."""

    protocol_version = "HTTP/1.1"
    body = lines([impression(1), impression(2), b"bad"])

    def do_HEAD(self):
        found = self.path == "/logs/events"
        self.send_response(200 if found else 403)
        self.send_header("Content-Length", str(len(self.body) if found else 0))
        self.end_headers()
        return found

    def do_GET(self):
        self.wfile.write(self.body if self.do_HEAD() else b"")

    def log_message(self, *_):
        pass


def test_object_store_url_is_read_and_its_secret_never_shown(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), OneObject) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        options = f"?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{server.server_port}"
        try:
            outcome = read(tmp_path, f"s3://key:hunter2@logs/events{options}")
            with pytest.raises(ClickloomError, match="s3://logs/other") as refusal:
                read(tmp_path, f"s3://key:hunter2@logs/other{options}")
        finally:
            server.shutdown()
    assert outcome.column("impression_id") == ["i1", "i2"]
    assert outcome.rejects[0]["place"] == "s3://logs/events line 3"
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("secret", ["hun/ter2", "12/hunter2", "hun?ter2", "hun#ter2", "hun[ter2"])
def test_secret_that_would_end_the_host_is_refused_unshown(tmp_path, secret, monkeypatch):
    monkeypatch.setattr("pyarrow.fs.FileSystem", None)  # nothing may be contacted
    monkeypatch.setattr("clickloom_workers.maintenance.backup_store.BackupStore", None)
    url = f"s3://key:{secret}@logs/events"
    for use in (lambda: read(tmp_path, url), lambda: open_backup_store(url).__enter__()):
        with pytest.raises(ClickloomError, match="Percent-encode") as refusal:
            use()
        assert "hun" not in str(refusal.value) and "ter2" not in str(refusal.value)


def test_at_sign_in_a_path_is_no_secret():
    for url in ("s3://key:a%2Fb@logs/a@b/c", "s3://logs/a:b/c@d", "hdfs://host:8020/a@b", "a:/b@c"):
        assert require_escaped_secret(url) is None
