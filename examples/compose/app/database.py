"""Runs SQL in PostgreSQL. It speaks just enough of the protocol to need no driver in the image."""

import socket
import struct

PROTOCOL_VERSION = 3 << 16


def query(sql: str) -> list[str]:
    """Runs one statement on the host `db`, and returns the first column of each row."""
    with socket.create_connection(("db", 5432), timeout=10) as connection:
        login = struct.pack("!i", PROTOCOL_VERSION) + b"user\0postgres\0\0"
        for kind, body in [(b"", login), (b"Q", sql.encode() + b"\0"), (b"X", b"")]:
            connection.sendall(kind + struct.pack("!i", len(body) + 4) + body)
        replies = connection.makefile("rb")
        values = []
        while header := replies.read(5):
            kind, length = struct.unpack("!ci", header)
            body = replies.read(length - 4)
            if kind == b"E":
                raise OSError(body.replace(b"\0", b" ").decode())
            if kind == b"D":
                (size,) = struct.unpack_from("!i", body, 2)
                values.append(body[6 : 6 + size].decode())
        return values
