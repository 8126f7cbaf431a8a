"""A real nginx on loopback, in front of one or more servers."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from bench.servers import free_port
from support.server import wait_until

_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path body;
    proxy_temp_path proxy;
    fastcgi_temp_path fastcgi;
    uwsgi_temp_path uwsgi;
    scgi_temp_path scgi;
    upstream replicas {{ {servers} }}
    server {{
        listen 127.0.0.1:{port};
        client_max_body_size {body_megabytes}m;
        proxy_read_timeout {read_timeout_ms}ms;
        location / {{
            proxy_pass http://replicas;
            proxy_http_version {http_version};
            proxy_set_header Host $http_host;
            {directives}
        }}
        location = /v1/realtime {{
            proxy_pass http://replicas;
            proxy_http_version 1.1;
            proxy_set_header Host $http_host;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection upgrade;
            {directives}
        }}
    }}
}}
"""


@contextlib.contextmanager
def gateway(ports, read_timeout=8, body_megabytes=20, *, http_version="1.0", directives=""):
    """Yields its URL. Requests go to the ports in turn, skipping any that refuses to connect.

    As by nginx's own defaults, replies are buffered, and the servers are asked in HTTP/1.0.
    """
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if nginx is None:
        pytest.skip("needs nginx")
    port = free_port()
    config = _CONFIG.format(
        servers=" ".join(f"server 127.0.0.1:{one} max_fails=0;" for one in ports),
        port=port,
        body_megabytes=body_megabytes,
        read_timeout_ms=round(read_timeout * 1000),
        http_version=http_version,
        directives=directives,
    )
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "nginx.conf").write_text(config)
        process = subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"])

        def listens():
            assert process.poll() is None, "nginx did not start"
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            wait_until(listens)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()
            process.wait()
