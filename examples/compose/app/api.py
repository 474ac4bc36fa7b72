"""`POST /PRODUCT` places an order and returns its number. `GET /ORDER` returns its state."""

from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from database import query


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.answer(f"INSERT INTO orders (product) VALUES ({int(self.path[1:])}) RETURNING id")

    def do_GET(self) -> None:
        self.answer(f"SELECT state FROM orders WHERE id = {int(self.path[1:])}")

    def answer(self, sql: str) -> None:
        rows = query(sql)
        self.send_response(200 if rows else 404)
        self.end_headers()
        self.wfile.write("".join(rows).encode())


ThreadingHTTPServer(("", 8000), Handler).serve_forever()
