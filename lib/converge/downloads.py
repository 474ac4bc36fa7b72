"""Serves the files of downloads.nix, in the background."""

import json
import os
import shutil
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

downloads, keys = json.loads(sys.argv[1]), sys.argv[2]
files = {(it["host"].lower(), unquote(it["path"])): it["file"] for it in downloads}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        file = files.get((self.headers.get("Host", "").split(":")[0].lower(), unquote(self.path)))
        if file is None:
            self.send_error(404, "Not among the spec's downloads")
            return
        # The file never changes, so any time that a client has is late enough.
        self.send_response(304 if "If-Modified-Since" in self.headers else 200)
        self.send_header("Last-Modified", self.date_time_string(1))
        if "If-Modified-Since" in self.headers:
            self.end_headers()
            return
        self.send_header("Content-Length", str(os.path.getsize(file)))
        self.end_headers()
        if self.command == "GET":
            with open(file, "rb") as source:
                shutil.copyfileobj(source, self.wfile)

    do_HEAD = do_GET


servers = []
for port, tls in {it["port"]: it["tls"] for it in downloads}.items():
    servers.append(server := ThreadingHTTPServer(("", port), Handler))
    if tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{keys}/server.crt", f"{keys}/server.key")
        server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
if not os.fork():
    threads = [Thread(target=server.serve_forever) for server in servers]
    for thread in threads:
        thread.start()
    threads[0].join()
