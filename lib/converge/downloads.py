"""Serves the files of a converge spec's `downloads` option. A proxy in front of it adds HTTPS.

downloads.nix runs this program on a machine of its own. The first argument is a JSON list of the
downloads, and the second is the port to listen on. The program exits once that port is open, and
leaves a child process that answers the requests.
"""

import json
import os
import shutil
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

downloads = json.loads(sys.argv[1])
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


server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler)
if os.fork() == 0:
    server.serve_forever()
