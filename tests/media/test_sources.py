"""The address rule is tested as a pure function. The only host that is contacted is this file's own server."""

import os
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from kimi_triton.errors import RequestError, StartupError
from kimi_triton.prompt.media import fetch
from tests.media.support import image_part, load, make_loader, picture, saved

PIXELS = picture()
FILE = saved(PIXELS)


@pytest.mark.parametrize(
    "address", ["8.8.8.8", "172.32.0.1", "2606:4700::1", "::ffff:8.8.8.8", "64:ff9b::808:808"]
)
def test_public_addresses(address):
    assert fetch.is_public(address)


@pytest.mark.parametrize(
    "address",
    [
        *("0.0.0.0", "127.0.0.1", "127.9.9.9", "10.1.2.3", "172.16.0.1", "192.168.1.1", "169.254.1.1"),
        *("100.64.0.1", "192.0.0.100", "198.18.0.1", "224.0.0.1", "240.0.0.1", "255.255.255.255"),
        *("::", "::1", "fe80::1", "fe80::1%eth0", "fc00::1", "fd00::2", "fec0::1", "ff02::1", "2001::1"),
        *(
            "::ffff:127.0.0.1",
            "::ffff:100.64.0.1",
            "::10.0.0.1",
            "64:ff9b::a00:1",
            "64:ff9b:1::1",
            "2002:a00:1::",
        ),
    ],
)
def test_addresses_that_are_not_public(address):
    assert not fetch.is_public(address)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.headers["Host"], self.path))
        _, route, *rest = self.path.split("/", 2)
        with suppress(OSError):
            getattr(self, f"serve_{route}")(*rest)

    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def serve_file(self, _=""):
        self.answer(200, self.server.file, Content_Length=len(self.server.file), Content_Type="text/html")

    def serve_unsized(self):
        self.answer(200, FILE)

    def serve_short(self):
        self.answer(200, FILE[:99], Content_Length=len(FILE))

    def serve_missing(self):
        self.answer(404)

    def serve_hops(self, count):
        self.answer(302, Location=f"/hops/{int(count) - 1}" if int(count) > 1 else "/file")

    def serve_to(self, url):
        self.answer(307, Location=url)

    def serve_drip(self, stage):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n" + (b"\r\n" if stage == "body" else b"Slow: "))
        for _ in range(3000):
            self.wfile.write(b"x")
            time.sleep(0.02)

    def log_message(self, *_):
        pass


@contextmanager
def serving(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.file, server.url = [], FILE, f"http://127.0.0.1:{server.server_port}"
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def server():
    with serving() as started:
        yield started


def get(url, domains=("127.0.0.1",), folder=None, **limits):
    settings = {"allowed_media_domains": domains, "allowed_local_media_path": folder and str(folder)}
    return load(make_loader(**settings, media_io_kwargs={"image": limits}), image_part(url))[0].frames[0]


@pytest.mark.parametrize("path", ["/file", "/unsized", "/hops/5", "/file/a é.png?sig=a%2Fb&c=d#top"])
def test_a_named_host_is_fetched_from(server, path):
    np.testing.assert_array_equal(get(server.url + path), PIXELS)
    assert server.seen[-1][0] == f"127.0.0.1:{server.server_port}"
    assert "?" not in path or server.seen[-1][1] == "/file/a%20%C3%A9.png?sig=a%2Fb&c=d"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"])
def test_a_private_host_is_never_contacted(server, host):
    with pytest.raises(RequestError, match=r"^part 0 leads to .* whose address is private"):
        get(f"http://{host}:{server.server_port}/file", domains=None)
    assert not server.seen


def test_a_redirect_is_held_to_the_list(server):
    with pytest.raises(RequestError, match="leads to localhost, which --allowed-media-domains does not name"):
        get(f"{server.url}/to/http://localhost:{server.server_port}/file")
    assert len(server.seen) == 1


def test_a_redirect_is_held_to_the_address_rule(server, monkeypatch):
    verdicts = iter([True, False])  # the server passes for a public one once
    monkeypatch.setattr(fetch, "is_public", lambda address: next(verdicts))
    with pytest.raises(RequestError, match="whose address is private"):
        get(f"{server.url}/hops/1", domains=None)
    assert len(server.seen) == 1


def test_a_redirect_cannot_reach_a_local_file(server, tmp_path):
    (tmp_path / "a.png").write_bytes(FILE)
    with pytest.raises(RequestError, match="redirects to one that is not"):
        get(f"{server.url}/to/{tmp_path.as_uri()}/a.png", folder=tmp_path)


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [
        ("/hops/6", {}, "redirects more than 5 times"),
        ("/missing", {}, "status 404"),
        ("/short", {}, "closed before the end"),
        ("/file", {"max_bytes": 100}, "larger than the limit of 100 bytes"),
        ("/unsized", {"max_bytes": 100}, "larger than the limit of 100 bytes"),
        ("/drip/headers", {"timeout": 0.2}, "not downloaded within 0.2 s"),
        ("/drip/body", {"timeout": 0.2}, "not downloaded within 0.2 s"),
        ("99999/file", {}, "not a valid URL"),
    ],
)
def test_a_failed_download_names_its_cause(server, path, limits, cause):
    with pytest.raises(RequestError, match=f"^part 0 .*{cause}"):
        get(server.url + path, **limits)


def test_many_downloads_keep_their_order_and_a_changed_file_is_seen(server):
    loader, other = make_loader(allowed_media_domains=["127.0.0.1"]), picture(30, 20)
    parts = [image_part(f"{server.url}/{path}") for path in ("file", "unsized", "unsized") * 4]
    load(loader, *parts)
    server.file = saved(other)
    assert [each.size for each in load(loader, *parts)] == [(30, 20), (48, 80), (48, 80)] * 4


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
@pytest.mark.parametrize(
    ("name", "is_trusted"), [("IP:127.0.0.1", True), ("IP:127.0.0.1", False), ("DNS:other.invalid", True)]
)
def test_https_needs_a_trusted_certificate_for_the_host(tmp_path, monkeypatch, name, is_trusted):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = f"openssl req -x509 -nodes -newkey rsa:2048 -subj /CN=test -addext subjectAltName={name}"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    if is_trusted:
        monkeypatch.setattr(fetch, "_tls", lambda: ssl.create_default_context(cafile=certificate))
    with serving(context) as server:
        url = f"https://127.0.0.1:{server.server_port}/file"
        if is_trusted and name.startswith("IP"):
            np.testing.assert_array_equal(get(url), PIXELS)
        else:
            with pytest.raises(RequestError, match="certificate verify failed"):
                get(url)


def test_local_files_stay_under_their_folder(tmp_path):
    folder, outside = tmp_path / "media", tmp_path / "media-private.png"
    folder.mkdir()
    for path in (folder / "my #1.png", outside):
        path.write_bytes(FILE)
    (folder / "link.png").symlink_to(outside)
    os.mkfifo(folder / "pipe")
    inside = (folder / "my #1.png").as_uri()
    for url in (inside, f"file://{folder}/my #1.png"):
        np.testing.assert_array_equal(get(url, folder=folder), PIXELS)
    with pytest.raises(RequestError, match="started without --allowed-local-media-path"):
        get(inside)
    with pytest.raises(RequestError, match="larger than the limit"):
        get(inside, folder=folder, max_bytes=10)
    for name in ("../media-private.png", "%2e%2e/media-private.png", "link.png", "../absent.png"):
        with pytest.raises(RequestError, match="is not under --allowed-local-media-path"):
            get(f"{folder.as_uri()}/{name}", folder=folder)
    for name in ("absent.png", "pipe", ""):
        with pytest.raises(RequestError, match="does not name a file"):
            get(f"{folder.as_uri()}/{name}", folder=folder)
    with pytest.raises(RequestError, match="not a valid URL"):
        get(f"{folder.as_uri()}/a%00", folder=folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"allowed_local_media_path": __file__},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_media_domains": ["example.com:8080"]},
        {"limit_mm_per_prompt": {"image": -1}},
        {"limit_mm_per_prompt": {"audio": 1}},
        {"media_io_kwargs": {"video": {"fps": 0}}},
        {"media_io_kwargs": {"image": {"max_pixels": "many"}}},
        {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}},
    ],
)
def test_a_bad_setting_is_refused_by_its_flag(settings):
    with pytest.raises(StartupError, match="--" + next(iter(settings)).replace("_", "-")):
        make_loader(**settings)
