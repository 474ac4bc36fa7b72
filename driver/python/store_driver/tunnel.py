"""Makes the ports that are forwarded from the host to machines reachable from the test script.

The *driver*, which is the part of `store` that runs the machines, listens for each forwarded port
on the host's loopback interface. The script runs in a sandbox that has a loopback interface of its
own, so it cannot reach those ports. This module listens on the same ports in the sandbox, and
relays each connection through a call to the driver.
"""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from .connection import CLIENT_THREAD_NAME, Connection, Fatal, MachineError

RETRY_INTERVAL = 0.02


def forward(
    connection: Connection, machine: str, host: int, guest: int, address: str | None
) -> None:
    """Listens on the port `host`, and relays its connections to the port `guest` of a machine."""
    # The script cannot listen on a port below 1024. Such a port is forwarded only on the host.
    with suppress(OSError):
        listener = socket.create_server(("127.0.0.1", host))
        params = {"machine": machine, "port": guest, "address": address, "quiet": True}

        def accept() -> None:
            # This sleeps on an event, because nondeterminism.py patches time.sleep, and would
            # record the sleep as one that the test script had made.
            pause = threading.Event()
            while True:
                try:
                    in_background(serve, connection, listener.accept()[0], params)
                except (OSError, RuntimeError):
                    # The client has given up, or the process is out of descriptors or threads for
                    # now.
                    pause.wait(RETRY_INTERVAL)

        in_background(accept)


def serve(connection: Connection, client: socket.socket, params: dict[str, object]) -> None:
    """Relays one connection in both directions."""
    # The machine's data is queued, so that a slow reader does not block the replies to other calls.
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

    threading.Thread(target=run, name=CLIENT_THREAD_NAME, daemon=True).start()
