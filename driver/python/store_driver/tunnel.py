"""Gives the script, whose sandbox has a loopback interface of its own, the forwarded ports too."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from .connection import OURS, Connection, Fatal, MachineError

RETRY_INTERVAL = 0.02


def forward(
    connection: Connection, machine: str, host: int, guest: int, address: str | None
) -> None:
    # The script has no right to a port below 1024.
    with suppress(OSError):
        listener = socket.create_server(("127.0.0.1", host))
        params = {"machine": machine, "port": guest, "address": address, "quiet": True}

        def accept() -> None:
            # A call of time.sleep would be recorded as a part of the script.
            pause = threading.Event()
            while True:
                try:
                    in_background(serve, connection, listener.accept()[0], params)
                except (OSError, RuntimeError):
                    # The client has given up, or descriptors or threads have run out for now.
                    pause.wait(RETRY_INTERVAL)

        in_background(accept)


def serve(connection: Connection, client: socket.socket, params: dict[str, object]) -> None:
    # What the script does not read yet must not hold up the answers to its calls.
    answers: SimpleQueue[bytes] = SimpleQueue()
    call = connection.open("connect", answers.put, b"", **params)

    def pass_in() -> None:
        while call.write(data := client.recv(1 << 16)) and data:
            pass

    def wait() -> None:
        with suppress(MachineError, Fatal):
            call.result()
        answers.put(b"")

    in_background(pass_in)
    in_background(wait)
    with client:
        try:
            while data := answers.get():
                client.sendall(data)
            client.shutdown(socket.SHUT_RDWR)
        finally:
            call.cancel()


def in_background(work: Callable[..., None], *arguments: object) -> None:
    def run() -> None:
        with suppress(OSError, Fatal):
            work(*arguments)

    threading.Thread(target=run, name=OURS, daemon=True).start()
