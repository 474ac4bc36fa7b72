"""`ansible-playbook`, with a loop over single tasks in the place of its run.

../script.rs has the protocol. Each step is a run of the task's own play, from which all other tasks
are left out. What Ansible would have kept from those is the helper's memory.
"""

import json
import os
import pickle
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ansible.cli.playbook import main
from ansible.executor.play_iterator import PlayIterator
from ansible.executor.playbook_executor import PlaybookExecutor
from ansible.executor.task_queue_manager import TaskQueueManager
from ansible.playbook import Playbook
from ansible.playbook.block import Block
from ansible.playbook.play import Play
from ansible.plugins.loader import become_loader, connection_loader, shell_loader
from ansible.utils.display import Display

DESK = Path(os.environ.pop("desk"))
HOST = "machine"
# Modules whose results are variables, or that may hide any other.
SOURCES = re.compile(r"(.*\.)?(set_fact|include.*|.*_facts|setup|getent|meta|group_by)")

compile_play, run_playbook, make_iterator = (
    Play.compile,
    PlaybookExecutor.run,
    PlayIterator.__init__,
)


@dataclass
class Memory:
    facts: dict[str, Any] = field(default_factory=dict)
    registered: dict[str, Any] = field(default_factory=dict)
    included: dict[str, Any] = field(default_factory=dict)
    groups: set[str] = field(default_factory=set)
    notified: list[str] = field(default_factory=list)
    ended_plays: set[int] = field(default_factory=set)


@dataclass
class Unit:
    play: int
    # Among the parts of its play. Gathering facts is none of those.
    part: int | None
    action: dict[str, Any]


def parts(play: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each task as a block, with what that holds. A block with `rescue` or `always` stays whole."""
    completed = set()

    def split(block: Any) -> Iterator[tuple[Any, list[Any]]]:
        if block.rescue or block.always:
            yield block, block.get_tasks()
            return
        for task in block.block:
            if isinstance(task, Block):
                yield from split(task)
                continue
            alone = block.copy(exclude_parent=True, exclude_tasks=True)
            alone._parent, alone.block, alone.rescue, alone.always = block._parent, [task], [], []
            yield alone, [task]

    for block, tasks in (it for whole in compile_play(play) for it in split(whole)):
        role = tasks[0]._role if tasks else None
        once = role and not role._metadata.allow_duplicates and id(play._get_cached_role(role))
        if tasks and tasks[0].implicit and role:
            completed.add(once)
        elif tasks and not (once and once in completed):
            yield block, tasks


def units(plays: list[Any]) -> Iterator[Unit]:
    for number, play in enumerate(plays):
        if play.gather_facts in (None, True):
            yield Unit(number, None, {"name": "Gathering Facts", "isSource": True})
        may_notify = False
        for part, (block, tasks) in enumerate(parts(play)):
            if tasks[0].implicit:
                if may_notify:
                    yield Unit(number, part, {"name": "handlers", "isConsequence": True})
                may_notify = False
                continue
            may_notify |= any(it.notify or "include" in it.action for it in tasks)
            action = {
                "name": str(block.name if len(tasks) > 1 and block.name else tasks[0].get_name()),
                "place": tasks[0].get_path(),
                "isSource": any(it.register or SOURCES.fullmatch(it.action) for it in tasks),
            }
            yield Unit(number, part, action)


def listing(all_units: list[Unit]) -> bytes:
    """Each comes after the one before it."""
    seen: Counter[str] = Counter()
    actions: list[dict[str, Any]] = []
    for unit in all_units:
        name = unit.action["name"]
        seen[name] += 1
        name += f" ({seen[name]})" if seen[name] > 1 else ""
        actions.append({**unit.action, "name": name, "after": [it["name"] for it in actions[-1:]]})
    return json.dumps(actions).encode()


def apply(executor: Any, playbook: Any, all_units: list[Unit]) -> tuple[bytes, int]:
    head, _, saved = (DESK / "input").read_bytes().partition(b"\n")
    unit, again = all_units[int(head.split()[0])], head.endswith(b"again")
    memory: Memory = pickle.loads(saved) if saved else Memory()
    if unit.play in memory.ended_plays:
        return saved, 0
    variables, inventory = executor._variable_manager, executor._inventory
    variables._fact_cache.set(HOST, memory.facts)
    variables._nonpersistent_fact_cache[HOST] = memory.registered
    variables._vars_cache[HOST] = memory.included
    join(inventory, memory.groups)

    def only_the_unit(play: Any) -> list[Any]:
        blocks = [block for block, _ in parts(play)]
        # When a task is run again, its handlers follow at once, so that it is blamed for them.
        return [] if unit.part is None else [blocks[unit.part], *(blocks[-1:] if again else [])]

    iterators = []

    def with_notifications(iterator: Any, *args: Any, **options: Any) -> None:
        make_iterator(iterator, *args, **options)
        iterators.append(iterator)
        for name in [] if again else memory.notified:
            iterator.add_notification(HOST, name)

    play = playbook.get_plays()[unit.play]
    play.gather_facts, playbook._entries = unit.part is None, [play]
    Play.compile, PlayIterator.__init__ = only_the_unit, with_notifications
    Playbook.load = lambda *args, **options: playbook
    executor._tqm = TaskQueueManager(inventory, variables, executor._loader, executor.passwords)
    status = int(run_playbook(executor))

    memory.facts = variables._fact_cache.get(HOST) if variables._fact_cache.contains(HOST) else {}
    memory.registered = variables._nonpersistent_fact_cache[HOST]
    memory.included = variables._vars_cache[HOST]
    memory.groups = {group.name for group in inventory.get_host(HOST).get_groups()}
    for iterator in iterators:
        memory.notified = iterator.get_state_for_host(HOST).handler_notifications
        if iterator.end_play or HOST in iterator._play._removed_hosts:
            memory.ended_plays.add(unit.play)
    return pickle.dumps(memory), status


def join(inventory: Any, groups: set[str]) -> None:
    for group in groups - {"all", "ungrouped", "localhost", HOST}:
        inventory.add_host(HOST, inventory.add_group(group))
    inventory.reconcile_inventory()


def answer(work: Callable[[], tuple[bytes, int]]) -> None:
    """A child knows nothing of earlier steps."""
    sys.stdout.flush()
    if not (child := os.fork()):
        status = 1
        try:
            output, status = work()
            (DESK / "output").write_bytes(output)
        except Exception as error:
            Display().error(error)
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    (DESK / "done").write_text(f"{status % 256}\n")


def serve(executor: Any) -> int:
    for loader in (connection_loader, shell_loader, become_loader):
        list(loader.all(class_only=True))
    playbook = Playbook.load(executor._playbooks[0], executor._variable_manager, executor._loader)
    plays = playbook.get_plays()
    # The machine is every host that a play is for, and has the variables of those groups.
    for play in plays:
        words = re.split(
            "[,:&]", ",".join(map(str, [play.hosts] if isinstance(play.hosts, str) else play.hosts))
        )
        join(executor._inventory, {it.strip() for it in words if re.fullmatch(r"\s*\w+\s*", it)})
        play.hosts, play.force_handlers = [HOST], False
    all_units = list(units(plays))
    with open(DESK / "go", "r+b", buffering=0) as go:
        answer(lambda: (listing(all_units), 0))
        while go.read(1):
            answer(lambda: apply(executor, playbook, all_units))
    return 0


PlaybookExecutor.run = serve
main(["ansible-playbook", *sys.argv[1:]])
