# Checks that the events of watches on two machines are ordered by time, and the waits for them.
# It continues ../script.py, which defines the helpers and the machines `one` and `two`.

stop.resume()
first, second = (node.watch("shop0", "handle", capture=["number"]) for node in machines)

for number in range(10):
    send(machines[number % 2], number)
    answers(machines[number % 2], 2 + number // 2)
t.assertEqual([it["number"] for it in all_events(first, second)], list(range(10)))

t.assertEqual([wait_for_any(second, first)["number"] for _ in range(2)], [0, 1])
t.assertEqual([it["number"] for it in wait_for_all(second, first)], [3, 2])
t.assertEqual(
    [it["number"] for it in wait_for_all([first, second, first], ordered=True)], [4, 5, 6]
)
refused(
    "the event at handle on two came before one at handle on one",
    wait_for_all,
    first,
    second,
    ordered=True,
)
t.assertEqual([it.machine for it in wait_for_all(second, first, ordered=True)], [two, one])
refused(
    r"no event came within 100ms at handle on one \(earlier hits: 5\)",
    wait_for_all,
    first,
    second,
    timeout=0.1,
)

refused("needs suspend=True", first.events()[0].resume)

with subtest("a pause does not disturb the order"):
    t.assertEqual(second.wait()["number"], 9)
    two.pause()
    # The clock of `one` runs on while `two` is paused, so the two clocks drift a second apart.
    one.succeed("sleep 1")
    send(one, 10)
    answers(one, 7)
    two.resume()
    send(two, 11)
    t.assertEqual(
        [it["number"] for it in wait_for_all(first, second, ordered=True, timeout=60)], [10, 11]
    )
