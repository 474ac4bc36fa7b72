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
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ansible._internal._templating._engine import TemplateEngine
from ansible.cli.playbook import main
from ansible.executor.play_iterator import PlayIterator
from ansible.executor.playbook_executor import PlaybookExecutor
from ansible.executor.task_queue_manager import TaskQueueManager
from ansible.playbook import Playbook
from ansible.playbook.block import Block
from ansible.playbook.handler import Handler
from ansible.playbook.play import Play
from ansible.playbook.role_include import IncludeRole
from ansible.playbook.task import Task
from ansible.playbook.task_include import TaskInclude
from ansible.plugins.loader import become_loader, connection_loader, shell_loader
from ansible.utils.display import Display

DESK = Path(os.environ.pop("desk"))
WANTED_HOST = os.environ.pop("host")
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
    # The units that have included a role, which has brought handlers and variables to its play.
    includers: list[int] = field(default_factory=list)
    is_second_run: bool = False

    def for_second_run(self, results: set[str]) -> "Memory":
        """It keeps only the results of tasks, for those that a finding keeps from running."""
        kept = {name: value for name, value in self.registered.items() if name in results}
        kept = {name: {**it, "changed": False} for name, it in kept.items() if isinstance(it, dict)}
        return replace(self, registered=kept, ended_plays=set(), is_second_run=True)


@dataclass
class Unit:
    play: int
    # Among the parts of its play. Gathering facts is none of those.
    parts: list[int]
    action: dict[str, Any]
    # The names that its tasks register.
    results: set[str] = field(default_factory=set)
    # Its conditions, if they are about such results.
    guard: list[str] = field(default_factory=list)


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


def units(plays: list[Any]) -> list[Unit]:
    found: list[Unit] = []
    for number, play in enumerate(plays):
        if play.gather_facts in (None, True):
            found.append(Unit(number, [], {"name": "Gathering Facts", "isSource": True}))
        may_notify = False
        for part, (block, tasks) in enumerate(parts(play)):
            if tasks[0].implicit:
                if may_notify:
                    found.append(Unit(number, [part], {"name": "handlers", "isConsequence": True}))
                may_notify = False
                continue
            may_notify |= any(it.notify or "include" in it.action for it in tasks)
            results = {it.register for it in tasks if it.register}
            is_source = bool(results) or any(SOURCES.fullmatch(it.action) for it in tasks)
            known = {name for unit in found for name in unit.results}
            guard = [str(it) for it in tasks[0].when if known & set(re.findall(r"\w+", str(it)))]
            # One look guards them all, and is satisfied only once the last has run.
            if guard and (found[-1].play, found[-1].guard) == (number, guard):
                found[-1].parts.append(part)
                found[-1].results |= results
                found[-1].action["isSource"] |= is_source
                found[-1].action["name"] += f" + {tasks[0].get_name()}"
                continue
            name = block.name if len(tasks) > 1 and block.name else tasks[0].get_name()
            action = {"name": str(name), "place": tasks[0].get_path(), "isSource": is_source}
            found.append(Unit(number, [part], action, results, guard))
    return found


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


def narrow(unit: Unit, includers: list[Unit], again: bool) -> None:
    """Has a play run only this unit, after those that bring roles, less the tasks of those."""
    hollow: set[str] = set()

    def blocks_of(play: Any) -> list[Any]:
        every = list(parts(play))
        earlier = [every[part] for it in includers for part in it.parts]
        hollow.update(task._uuid for _, tasks in earlier for task in tasks)
        # When a task is run again, its handlers follow at once, so that it is blamed for them.
        own = [every[part] for part in unit.parts] + (every[-1:] if again and unit.parts else [])
        return [block for block, _ in earlier + own]

    def is_wanted(task: Any, *args: Any, **options: Any) -> bool:
        above = task
        while above is not None and above._uuid not in hollow:
            above = above._parent
        is_left_out = above is not None and not isinstance(task, (Handler, TaskInclude))
        return not is_left_out and bool(has_tags(task, *args, **options))

    has_tags, Play.compile, Task.evaluate_tags = Task.evaluate_tags, blocks_of, is_wanted


def apply(executor: Any, playbook: Any, host: str, all_units: list[Unit]) -> tuple[bytes, int]:
    head, _, saved = (DESK / "input").read_bytes().partition(b"\n")
    number, again = int(head.split()[0]), head.endswith(b"again")
    unit, memory = all_units[number], pickle.loads(saved) if saved else Memory()
    if again and not memory.is_second_run:
        memory = memory.for_second_run({name for it in all_units for name in it.results})
    if unit.play in memory.ended_plays:
        return saved, 0
    variables, inventory = executor._variable_manager, executor._inventory
    variables._fact_cache.set(host, memory.facts)
    variables._nonpersistent_fact_cache[host] = memory.registered
    variables._vars_cache[host] = memory.included
    join(inventory, host, memory.groups)
    earlier = [all_units[it] for it in memory.includers if it < number]
    narrow(unit, [it for it in earlier if it.play == unit.play], again)

    iterators = []

    def with_notifications(iterator: Any, *args: Any, **options: Any) -> None:
        make_iterator(iterator, *args, **options)
        iterators.append(iterator)
        for name in [] if again else memory.notified:
            iterator.add_notification(host, name)

    def noting_roles(include: Any, *args: Any, **options: Any) -> Any:
        if number not in memory.includers and any(map(includes, unit.parts)):
            memory.includers.append(number)
        return include_role(include, *args, **options)

    def includes(part: int) -> bool:
        return any(isinstance(it, TaskInclude) for it in list(parts(play))[part][1])

    play, include_role = playbook.get_plays()[unit.play], IncludeRole.get_block_list
    play.gather_facts, playbook._entries = not unit.parts, [play]
    PlayIterator.__init__, IncludeRole.get_block_list = with_notifications, noting_roles
    Playbook.load = lambda *args, **options: playbook
    executor._tqm = TaskQueueManager(inventory, variables, executor._loader, executor.passwords)
    status = int(run_playbook(executor))

    memory.facts = variables._fact_cache.get(host) if variables._fact_cache.contains(host) else {}
    memory.registered = variables._nonpersistent_fact_cache[host]
    memory.included = variables._vars_cache[host]
    memory.groups = {group.name for group in inventory.get_host(host).get_groups()}
    for iterator in iterators:
        memory.notified = iterator.get_state_for_host(host).handler_notifications
        if iterator.end_play or host in iterator._play._removed_hosts:
            memory.ended_plays.add(unit.play)
    return pickle.dumps(memory), status


def join(inventory: Any, host: str, groups: set[str]) -> None:
    for group in groups - {"all", "ungrouped", "localhost", *inventory.hosts}:
        inventory.add_host(host, inventory.add_group(group))
    inventory.reconcile_inventory()


def cast(executor: Any, playbook: Any) -> str:
    """Says which host the machine is, and keeps the plays for that one."""
    inventory, plays, patterns = executor._inventory, playbook.get_plays(), []
    for play in plays:
        variables = executor._variable_manager.get_vars(play=play)
        hosts = TemplateEngine(executor._loader, variables).template(play.hosts)
        patterns.append(",".join([hosts] if isinstance(hosts, str) else hosts))
    listed = [it.name for pattern in patterns for it in inventory.get_hosts(pattern)]
    host = WANTED_HOST or next((it for it in listed if it in inventory.hosts), None)
    if host in inventory.hosts:
        named = [[it.name for it in inventory.get_hosts(pattern)] for pattern in patterns]
        playbook._entries = [it for it, names in zip(plays, named, strict=True) if host in names]
    else:
        host = host or ("localhost" if set(patterns) == {"localhost"} else "machine")
        inventory.add_host(host, "all")
        words = {word.strip() for word in re.split("[,:&]", ",".join(patterns))}
        join(inventory, host, {it for it in words if re.fullmatch(r"[\w.-]+", it)})
    for play in plays:
        play.hosts, play.force_handlers = [host], False
    return str(host)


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
    host = cast(executor, playbook)
    all_units = units(playbook.get_plays())
    with open(DESK / "go", "r+b", buffering=0) as go:
        answer(lambda: (listing(all_units), 0))
        while go.read(1):
            answer(lambda: apply(executor, playbook, host, all_units))
    return 0


PlaybookExecutor.run = serve
main(["ansible-playbook", *sys.argv[1:]])
