"""Runs the tasks of an Ansible playbook one at a time, on request from `store converge`.

This script starts `ansible-playbook`, and replaces its run of the whole playbook with a loop that
serves requests. ../script.rs describes the protocol. For each request, a forked child runs the play
that contains the requested task, with all other tasks left out. What Ansible would have kept from
earlier tasks, such as facts and registered results, travels between requests as a `RunState`.

`store converge` runs each task a second time, to check that it then changes nothing. A *finding* is
a fault of the playbook that such a check has revealed.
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
from typing import Any, NamedTuple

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

# The directory that holds the files and pipes of the protocol.
SCRATCH_DIRECTORY = Path(os.environ.pop("desk"))
# The inventory's host that the machine stands for. It is empty if the option `ansible.host` is not
# set.
REQUESTED_HOST = os.environ.pop("host")
# The modules that set variables, or that may run other tasks which do.
VARIABLE_MODULES = re.compile(r"(.*\.)?(set_fact|include.*|.*_facts|setup|getent|meta|group_by)")

# This script patches these methods of Ansible, and still needs the originals.
original_compile = Play.compile
original_run = PlaybookExecutor.run
original_iterator_init = PlayIterator.__init__


@dataclass
class RunState:
    """What Ansible has accumulated from the actions that have run so far."""

    facts: dict[str, Any] = field(default_factory=dict)
    # The results of `register`, and the variables from `set_fact`.
    registered: dict[str, Any] = field(default_factory=dict)
    # The variables from `include_vars`.
    included_variables: dict[str, Any] = field(default_factory=dict)
    # The inventory groups that the host is in.
    groups: set[str] = field(default_factory=set)
    # The handlers that have been notified, and have not run yet.
    notified: list[str] = field(default_factory=list)
    # The indices of the plays that a `meta` task has ended early.
    ended_plays: set[int] = field(default_factory=set)
    # The indices of the actions that have included a role, with its handlers and variables.
    role_includers: list[int] = field(default_factory=list)
    is_second_run: bool = False

    def for_second_run(self, result_names: set[str]) -> "RunState":
        """Returns the state in which a second run of the playbook starts.

        Registered results are kept, marked as unchanged, because a finding may prevent the task
        that registers one from being run again. Variables from `set_fact` are dropped.
        """
        results = {
            name: {**result, "changed": False}
            for name, result in self.registered.items()
            if name in result_names and isinstance(result, dict)
        }
        return replace(self, registered=results, ended_plays=set(), is_second_run=True)


class PlayPart(NamedTuple):
    """One task wrapped in a block, or one whole block that has `rescue` or `always`."""

    block: Any
    tasks: list[Any]


@dataclass
class Action:
    """What `store converge` runs as one step: usually one task."""

    play_index: int
    # Indices into the result of `split_play`. This is empty for the action that gathers facts.
    part_indices: list[int]
    # The JSON that describes the action to `store converge`.
    description: dict[str, Any]
    # The names under which the action's tasks register their results.
    result_names: set[str] = field(default_factory=set)
    # Those of the action's `when` conditions that refer to a registered result.
    result_conditions: list[str] = field(default_factory=list)


def serve(executor: Any) -> int:
    """Answers requests forever. This replaces `PlaybookExecutor.run`."""
    # Load the plugins once, so that the children need not.
    for loader in (connection_loader, shell_loader, become_loader):
        list(loader.all(class_only=True))
    playbook = Playbook.load(executor._playbooks[0], executor._variable_manager, executor._loader)
    host = choose_host(executor, playbook)
    actions = find_actions(playbook.get_plays())
    with open(SCRATCH_DIRECTORY / "go", "r+b", buffering=0) as requests:
        answer(lambda: (describe_actions(actions), 0))
        while requests.read(1):
            answer(lambda: run_requested_action(executor, playbook, host, actions))
    return 0


def answer(work: Callable[[], tuple[bytes, int]]) -> None:
    """Calls `work` in a child process, and reports the output and the exit status that it returns.

    Forking keeps each request from leaving anything behind in this process.
    """
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            output, status = work()
            (SCRATCH_DIRECTORY / "output").write_bytes(output)
        except Exception as error:
            Display().error(error)
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    (SCRATCH_DIRECTORY / "done").write_text(f"{status % 256}\n")


def choose_host(executor: Any, playbook: Any) -> str:
    """Returns the name of the host that the machine stands for, and aims the plays at that host.

    If the host is in the inventory, the plays for other hosts are dropped. Otherwise the host is
    added to the inventory, in every group that a play names.
    """
    inventory = executor._inventory
    plays = playbook.get_plays()
    patterns = []
    for play in plays:
        variables = executor._variable_manager.get_vars(play=play)
        hosts = TemplateEngine(executor._loader, variables).template(play.hosts)
        patterns.append(hosts if isinstance(hosts, str) else ",".join(hosts))
    hosts_by_play = [[host.name for host in inventory.get_hosts(pattern)] for pattern in patterns]
    known_hosts = (name for names in hosts_by_play for name in names if name in inventory.hosts)
    host = REQUESTED_HOST or next(known_hosts, None)
    if host in inventory.hosts:
        playbook._entries = [
            play for play, names in zip(plays, hosts_by_play, strict=True) if host in names
        ]
    else:
        host = host or ("localhost" if set(patterns) == {"localhost"} else "machine")
        inventory.add_host(host, "all")
        words = {word.strip() for word in re.split("[,:&]", ",".join(patterns))}
        add_to_groups(inventory, host, {word for word in words if re.fullmatch(r"[\w.-]+", word)})
    for play in plays:
        play.hosts = [host]
        play.force_handlers = False
    return str(host)


def add_to_groups(inventory: Any, host: str, groups: set[str]) -> None:
    for group in groups - {"all", "ungrouped", "localhost", *inventory.hosts}:
        inventory.add_host(host, inventory.add_group(group))
    inventory.reconcile_inventory()


def split_play(play: Any) -> Iterator[PlayPart]:
    """Yields the parts of a play that can be run separately, in Ansible's order.

    The parts include the implicit tasks with which Ansible runs handlers. They leave out a
    repetition of a role that Ansible would run only once.
    """
    completed_roles = set()
    for whole_block in original_compile(play):
        for part in split_block(whole_block):
            if not part.tasks:
                continue
            role = part.tasks[0]._role
            single_use_role = None
            if role and not role._metadata.allow_duplicates:
                single_use_role = id(play._get_cached_role(role))
            if role and part.tasks[0].implicit:
                # Ansible appends an implicit task to each role, which marks the role as complete.
                completed_roles.add(single_use_role)
            elif single_use_role is None or single_use_role not in completed_roles:
                yield part


def split_block(block: Any) -> Iterator[PlayPart]:
    if block.rescue or block.always:
        yield PlayPart(block, block.get_tasks())
        return
    for task in block.block:
        if isinstance(task, Block):
            yield from split_block(task)
            continue
        # The task keeps a copy of its block, from which it inherits keywords such as `when`.
        wrapper = block.copy(exclude_parent=True, exclude_tasks=True)
        wrapper._parent = block._parent
        wrapper.block = [task]
        wrapper.rescue = []
        wrapper.always = []
        yield PlayPart(wrapper, [task])


def find_actions(plays: list[Any]) -> list[Action]:
    actions: list[Action] = []
    for play_index, play in enumerate(plays):
        if play.gather_facts in (None, True):
            gathering = {"name": "Gathering Facts", "setsVariables": True}
            actions.append(Action(play_index, [], gathering))
        may_have_notified = False
        for part_index, part in enumerate(split_play(play)):
            if part.tasks[0].implicit:
                if may_have_notified:
                    handlers = {"name": "handlers", "runsHandlers": True}
                    actions.append(Action(play_index, [part_index], handlers))
                may_have_notified = False
            else:
                if any(task.notify or "include" in task.action for task in part.tasks):
                    may_have_notified = True
                add_part(actions, play_index, part_index, part)
    return actions


def add_part(actions: list[Action], play_index: int, part_index: int, part: PlayPart) -> None:
    """Appends an action for `part`, or makes `part` a further part of the previous action."""
    block, tasks = part
    first_task = tasks[0]
    result_names = {task.register for task in tasks if task.register}
    sets_variables = bool(result_names) or any(
        VARIABLE_MODULES.fullmatch(task.action) for task in tasks
    )
    earlier_results = {name for action in actions for name in action.result_names}
    conditions = [
        str(condition)
        for condition in first_task.when
        if earlier_results & set(re.findall(r"\w+", str(condition)))
    ]
    # Neighbouring tasks with the same condition on a registered result form one action. Typically
    # that result says whether their work is already done, which is true only after the last of them
    # has run.
    if conditions:
        previous = actions[-1]
        if previous.play_index == play_index and previous.result_conditions == conditions:
            previous.part_indices.append(part_index)
            previous.result_names |= result_names
            previous.description["setsVariables"] |= sets_variables
            previous.description["name"] += f" + {first_task.get_name()}"
            return
    name = block.name if len(tasks) > 1 and block.name else first_task.get_name()
    description = {
        "name": str(name),
        "place": first_task.get_path(),
        "setsVariables": sets_variables,
    }
    actions.append(Action(play_index, [part_index], description, result_names, conditions))


def describe_actions(actions: list[Action]) -> bytes:
    """Returns the list of actions as JSON. Each has a unique name, and depends on the previous."""
    name_counts: Counter[str] = Counter()
    descriptions: list[dict[str, Any]] = []
    for action in actions:
        name = action.description["name"]
        name_counts[name] += 1
        if name_counts[name] > 1:
            name += f" ({name_counts[name]})"
        after = [descriptions[-1]["name"]] if descriptions else []
        descriptions.append({**action.description, "name": name, "after": after})
    return json.dumps(descriptions).encode()


def run_requested_action(
    executor: Any, playbook: Any, host: str, actions: list[Action]
) -> tuple[bytes, int]:
    """Runs the action that the file `input` names. Returns the new state and the exit status."""
    request, _, pickled_state = (SCRATCH_DIRECTORY / "input").read_bytes().partition(b"\n")
    index = int(request.split()[0])
    is_rerun = request.endswith(b"again")
    action = actions[index]
    state = pickle.loads(pickled_state) if pickled_state else RunState()
    if is_rerun and not state.is_second_run:
        state = state.for_second_run({name for other in actions for name in other.result_names})
    if action.play_index in state.ended_plays:
        return pickled_state, 0

    restore_variables(executor, host, state)
    role_includers = [
        actions[earlier]
        for earlier in state.role_includers
        if earlier < index and actions[earlier].play_index == action.play_index
    ]
    restrict_plays_to(action, role_includers, is_rerun)
    play = playbook.get_plays()[action.play_index]
    play.gather_facts = not action.part_indices
    playbook._entries = [play]

    iterators = []
    original_get_block_list = IncludeRole.get_block_list

    def init_iterator_with_notifications(iterator: Any, *args: Any, **options: Any) -> None:
        original_iterator_init(iterator, *args, **options)
        iterators.append(iterator)
        if not is_rerun:
            for handler in state.notified:
                iterator.add_notification(host, handler)

    def record_role_include(include: Any, *args: Any, **options: Any) -> Any:
        if index not in state.role_includers and has_include(play, action):
            state.role_includers.append(index)
        return original_get_block_list(include, *args, **options)

    PlayIterator.__init__ = init_iterator_with_notifications
    IncludeRole.get_block_list = record_role_include
    Playbook.load = lambda *args, **options: playbook
    executor._tqm = TaskQueueManager(
        executor._inventory, executor._variable_manager, executor._loader, executor.passwords
    )
    status = int(original_run(executor))

    save_variables(executor, host, state)
    for iterator in iterators:
        state.notified = iterator.get_state_for_host(host).handler_notifications
        if iterator.end_play or host in iterator._play._removed_hosts:
            state.ended_plays.add(action.play_index)
    return pickle.dumps(state), status


def has_include(play: Any, action: Action) -> bool:
    """Whether one of the action's own tasks is a dynamic include."""
    return any(
        isinstance(task, TaskInclude)
        for index in action.part_indices
        for task in list(split_play(play))[index].tasks
    )


def restore_variables(executor: Any, host: str, state: RunState) -> None:
    variables = executor._variable_manager
    variables._fact_cache.set(host, state.facts)
    variables._nonpersistent_fact_cache[host] = state.registered
    variables._vars_cache[host] = state.included_variables
    add_to_groups(executor._inventory, host, state.groups)


def save_variables(executor: Any, host: str, state: RunState) -> None:
    variables = executor._variable_manager
    state.facts = variables._fact_cache.get(host) if variables._fact_cache.contains(host) else {}
    state.registered = variables._nonpersistent_fact_cache[host]
    state.included_variables = variables._vars_cache[host]
    state.groups = {group.name for group in executor._inventory.get_host(host).get_groups()}


def restrict_plays_to(action: Action, role_includers: list[Action], is_rerun: bool) -> None:
    """Patches Ansible so that a play runs only the tasks of `action`.

    The includes in `role_includers` are repeated first, so that the handlers and variables of their
    roles exist. The tasks that they would bring in are skipped.
    """
    repeated_task_ids: set[str] = set()
    original_evaluate_tags = Task.evaluate_tags

    def compile_restricted(play: Any) -> list[Any]:
        parts = list(split_play(play))
        repeated = [parts[index] for other in role_includers for index in other.part_indices]
        repeated_task_ids.update(task._uuid for part in repeated for task in part.tasks)
        own = [parts[index] for index in action.part_indices]
        # The last part of a play runs the handlers. When a task is run again, its handlers follow
        # at once, so that their changes are blamed on the task.
        if is_rerun and own:
            own.append(parts[-1])
        return [part.block for part in repeated + own]

    def should_run(task: Any, *args: Any, **options: Any) -> bool:
        ancestor = task
        while ancestor is not None and ancestor._uuid not in repeated_task_ids:
            ancestor = ancestor._parent
        if ancestor is not None and not isinstance(task, (Handler, TaskInclude)):
            return False
        return bool(original_evaluate_tags(task, *args, **options))

    Play.compile = compile_restricted
    Task.evaluate_tags = should_run


PlaybookExecutor.run = serve
main(["ansible-playbook", *sys.argv[1:]])
