"""Let only the playground's own page, and programs on this machine, use the token."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers

# No other page may frame a reply, load it as a resource, or keep a handle on its window.
ISOLATION = [
    (b"x-frame-options", b"DENY"),
    (b"content-security-policy", b"frame-ancestors 'none'"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
]

_LOOPBACK = ("127.0.0.1", "localhost")


def is_own(headers: Headers) -> bool:
    """Browsers set these headers themselves, and a page cannot change them."""
    host = headers.get("host", "").lower()
    # A site can point its own name at 127.0.0.1, and would then count as the same origin.
    if host.partition(":")[0] not in _LOOPBACK:
        return False
    # A link or an image has no Origin. Another port of this machine is "same-site".
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return False
    try:
        pages = [urlsplit(headers[name]) for name in ("origin", "referer") if name in headers]
    except ValueError:
        return False
    return all((page.scheme, page.netloc.lower()) == ("http", host) for page in pages)
