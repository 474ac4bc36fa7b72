"""Serves the files of a converge spec's `downloads` option over HTTP and HTTPS.

downloads.nix runs this program on a machine of its own. The first argument is a JSON list of the
downloads, and the second is the directory with the TLS key and certificate. The program exits once
all ports are open, and leaves a child process that answers the requests.
"""

import json
import os
import shutil
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote

downloads = json.loads(sys.argv[1])
key_directory = sys.argv[2]
file_by_host_and_path = {
    (download["host"].lower(), unquote(download["path"])): download["file"]
    for download in downloads
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        host = self.headers.get("Host", "").split(":")[0].lower()
        file = file_by_host_and_path.get((host, unquote(self.path)))
        if file is None:
            self.send_error(404, "Not among the spec's downloads")
            return
        # The file never changes, so a client's copy is always current.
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


def listen(port: int, uses_tls: bool) -> ThreadingHTTPServer:
    server = ThreadingHTTPServer(("", port), Handler)
    if uses_tls:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(f"{key_directory}/server.crt", f"{key_directory}/server.key")
        server.socket = context.wrap_socket(
            server.socket, server_side=True, do_handshake_on_connect=False
        )
    return server


tls_by_port = {download["port"]: download["tls"] for download in downloads}
servers = [listen(port, uses_tls) for port, uses_tls in tls_by_port.items()]
if os.fork() == 0:
    threads = [Thread(target=server.serve_forever) for server in servers]
    for thread in threads:
        thread.start()
    threads[0].join()
