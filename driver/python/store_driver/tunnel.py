"""Gives the script, whose sandbox has a loopback interface of its own, the forwarded ports too."""

import socket
import threading
from contextlib import suppress

from .connection import Connection, Fatal, MachineError


def forward(
    connection: Connection, machine: str, host: int, guest: int, address: str | None
) -> None:
    # The script has no right to a port below 1024.
    with suppress(OSError):
        listener = socket.create_server(("127.0.0.1", host))

        def accept() -> None:
            while True:
                threading.Thread(target=serve, args=[listener.accept()[0]], daemon=True).start()

        def serve(client: socket.socket) -> None:
            call = connection.open(
                "connect", client.sendall, machine=machine, port=guest, address=address, quiet=True
            )

            def send() -> None:
                with suppress(OSError, Fatal):
                    while call.write(data := client.recv(1 << 16)) and data:
                        pass

            threading.Thread(target=send, daemon=True).start()
            with client, suppress(OSError):
                with suppress(MachineError, Fatal):
                    call.result()
                client.shutdown(socket.SHUT_RDWR)

        threading.Thread(target=accept, daemon=True).start()
