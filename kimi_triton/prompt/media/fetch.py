"""Downloads that a request cannot turn against the server's own network.

A name is resolved once, and the connection goes to an address that was checked. That, and a deadline for the
whole exchange, need the socket, which is why this is built on http.client.
"""

import functools
import http.client
import socket
import ssl
import string
import threading
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import quote, urljoin, urlsplit

from kimi_triton.errors import RequestError
from kimi_triton.prompt.media.options import FileLimits, plain_host
from kimi_triton.prompt.media.parts import MediaPart

MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)
_PORTS = {"http": 80, "https": 443}
_NAT64 = ip_network("64:ff9b::/96")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24")  # older Pythons count most of it as global


def is_public(address: str) -> bool:
    """False for private, loopback, link-local, shared, multicast and reserved addresses, however wrapped."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        if inner is not None:
            return is_public(str(inner))
        if ip.is_site_local:
            return False
    return ip.is_global and not (ip.is_multicast or ip.is_reserved or ip in _PROTOCOL_ASSIGNMENTS)


def too_large(part: MediaPart, max_bytes: int) -> RequestError:
    return part.error(f"is larger than the limit of {max_bytes} bytes")


def join_within(part: MediaPart, pieces: Iterable[bytes], max_bytes: int) -> bytes:
    """Asks for no piece after the one that passes the limit."""
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > max_bytes:
            raise too_large(part, max_bytes)
        kept.append(piece)
    return b"".join(kept)


def fetch(part: MediaPart, limits: FileLimits, domains: Set[str]) -> bytes:
    url, deadline = part.source.strip(), time.monotonic() + limits.timeout
    try:
        for _ in range(1 + MAX_REDIRECTS):
            with _get(part, url, domains, deadline) as response:
                if response.status not in _REDIRECTS or not (location := response.getheader("Location")):
                    return _read_body(part, response, limits.max_bytes)
                url = urljoin(url, quote(location, string.punctuation, "latin-1"))
    except RequestError:
        raise
    except (OSError, http.client.HTTPException) as error:
        if time.monotonic() >= deadline or isinstance(error, TimeoutError):
            raise part.error(f"was not downloaded within {limits.timeout:g} s") from None
        # Never the other side's own words, which need not be meant for this client.
        cause = getattr(error, "strerror", None) or "the answer is not valid HTTP"
        raise part.error(f"cannot be downloaded: {cause.rstrip('.')}") from None
    except ValueError:
        raise part.error("is not a valid URL, or redirects to one that is not") from None
    raise part.error(f"redirects more than {MAX_REDIRECTS} times")


def _read_body(part: MediaPart, response: http.client.HTTPResponse, max_bytes: int) -> bytes:
    if response.status != 200:
        raise part.error(f"cannot be downloaded: the host answers with status {response.status}")
    if (response.length or 0) > max_bytes:
        raise too_large(part, max_bytes)
    body = join_within(part, iter(lambda: response.read(1 << 20), b""), max_bytes)
    if response.length:  # what is still to come
        raise ConnectionError(0, "the connection closed before the end of the file")
    return body


@contextmanager
def _get(part: MediaPart, url: str, domains: Set[str], deadline: float) -> Iterator[http.client.HTTPResponse]:
    split = urlsplit(url)
    if split.scheme not in _PORTS or not split.hostname:
        raise ValueError(url)
    host, port = plain_host(split.hostname), split.port or _PORTS[split.scheme]
    if domains and host not in domains:
        raise part.error(f"leads to {host}, which --allowed-media-domains does not name")
    addresses = [str(each[4][0]) for each in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)]
    if host not in domains and not all(map(is_public, addresses)):
        raise part.error(
            f"leads to {host}, whose address is private, and --allowed-media-domains does not name it"
        )

    connection = http.client.HTTPConnection(host, port)
    connection.default_port = _PORTS[split.scheme]  # which the Host header leaves out
    with _connect(addresses, port, deadline) as raw, _cut_off(raw, deadline):
        try:
            connection.sock = (
                _tls().wrap_socket(raw, server_hostname=host) if split.scheme == "https" else raw
            )
            target = quote((split.path or "/") + (split.query and f"?{split.query}"), string.punctuation)
            connection.request("GET", target, headers={"User-Agent": "kimi-triton", "Accept": "*/*"})
            with connection.getresponse() as response:
                yield response
        finally:
            connection.close()


def _connect(addresses: list[str], port: int, deadline: float) -> socket.socket:
    """The first that answers. Each gets a share of the time, so that a dead IPv6 route does not take it all."""
    failure: OSError = TimeoutError()
    for index, address in enumerate(addresses):
        if (left := deadline - time.monotonic()) <= 0:
            break
        try:
            raw = socket.create_connection((address, port), left / min(2, len(addresses) - index))
        except OSError as error:
            failure = error
        else:
            raw.settimeout(left)
            return raw
    raise failure


@contextmanager
def _cut_off(raw: socket.socket, deadline: float) -> Iterator[None]:
    """A socket's own timeout starts again with every byte, so a slow host could hold it for ever."""

    def shut() -> None:
        with suppress(OSError):
            handle.shutdown(socket.SHUT_RDWR)

    with raw.dup() as handle:  # TLS takes `raw` over
        timer = threading.Timer(deadline - time.monotonic(), shut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
    if time.monotonic() >= deadline:  # a body of no stated length seems to end where it was cut off
        raise TimeoutError


@functools.cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()
