# The set-up that all files in cases/ share. `one` and `two` are the machines. Each runs the program
# `shop0`, which reads requests from /run/in and writes its answers to /run/out.
import re
from pathlib import Path


def line(file, mark):
    lines = Path(SOURCES, file).read_text().splitlines()
    return f"{file}:{next(at for at, text in enumerate(lines, 1) if mark in text)}"


def rows(watch):
    return [tuple(event[name] for name in watch.capture) for event in watch.events()]


def send(machine, text):
    machine.succeed(f"echo {text} >/run/in")


def answers(machine, count):
    machine.wait_until_succeeds(f"test $(wc -l </run/out) -ge {count}", timeout=60)
    return machine.succeed("cat /run/out").splitlines()


def refused(pattern, call, *args, **keywords):
    with t.assertRaisesRegex((MachineError, AssertionError), re.compile(pattern, re.DOTALL)):
        call(*args, **keywords)


start_all()
for node in machines:
    node.wait_for_file("/run/out")

# Each case inherits these two watches through a snapshot. The process on `two` stays suspended.
inherited = one.watch(
    "shop0", "push", capture=["item->name:string"], condition="queue->state == BROKEN"
)
send(one, "1st")
held = two.watch("shop0", "handle", capture=["number"], suspend=True, once=True)
send(two, "5")
stop = held.wait(timeout=60)
