# Checks watches that suspend a process, and probes, which evaluate expressions in that process.
# It continues ../script.py, which defines the helpers and the machines `one` and `two`.


def is_traced(machine):
    return (
        machine.execute("grep -h TracerPid /proc/$(pidof shop0)/task/*/status | grep -qvw 0")[0]
        == 0
    )


def is_ticking(machine, tries=100):
    with machine.watch("shop0", "tick") as ticks:
        return any(machine.succeed("sleep 0.3") or ticks.count() for _ in range(tries))


with subtest("a process that was held before the fork can be probed"):
    t.assertEqual((stop["number"], stop.probe("text"), stop.probe("total")), (5, "5", 0))
    t.assertEqual([it["function"] for it in stop.backtrace()], ["handle", "serve", "main"])
    t.assertEqual(
        stop.probe("item", frame=1), {"name": "5", "weight": 1, "flags": 0, "tilt": 0, "next": 0}
    )
    t.assertEqual(stop.probe("spare.slots"), [1, 2, 3, 4])
    t.assertEqual(stop.probe("factorial(4) + scale(1.5, 2, 3)"), 33.0)
    t.assertEqual(stop.probe('handle(10, "a new text")'), 10)
    assert not is_ticking(two, tries=1)

with subtest("a probe that goes wrong changes nothing"):
    refused('No symbol "nothing"', stop.probe, "nothing")
    refused("the call has crashed", stop.probe, "crash(0)")
    refused("probe did not end within", stop.probe, "(int) pause()", timeout=4)
    refused("there is no frame 9", stop.probe, "1", frame=9)
    stop.probe("number = 50")
    stop.resume()
    t.assertEqual(answers(two, 1), ["99 1"])
    refused("no longer held", stop.probe, "1")
    assert is_ticking(two) and not is_traced(two)

with subtest("a result is forced at the entry, and at the return"):
    for at, count in [("entry", 2), ("return", 3)]:
        with two.watch("shop0", "handle", suspend=True, at=at, condition="number == 8") as watch:
            send(two, "8")
            with watch.wait(timeout=60) as stop:
                stop.force_return(-count)
            t.assertEqual(answers(two, count)[-1], f"-{count} {count}")

with subtest("a function that starts with an inlined call, and one that returns a double"):
    for place, value, printed in [("outer", 50, "50 6.0\n"), ("scale", float("inf"), "3 inf\n")]:
        with one.watch("shop2", place, suspend=True) as watch:
            one.succeed("rm -f /tmp/printed; shop2 print >/tmp/printed &")
            with watch.wait(timeout=60) as stop:
                t.assertEqual(stop.backtrace()[0]["function"], place)
                refused("the function returns a value", stop.force_return)
                stop.force_return(1)
                stop.force_return(value)
        t.assertEqual(one.wait_until_succeeds("grep . /tmp/printed", timeout=60), printed)

with subtest("coroutines, and a process whose first thread has ended"):
    with one.watch("shop0", "yield", capture=["return"], suspend=True) as watch:
        one.succeed("shop0 switch &")
        for own in [0, 1, 0, 1]:
            with watch.wait(timeout=60) as stop:
                t.assertEqual(stop["return"], own)
    pid = one.succeed("shop-fixed leave >/dev/null & echo $!").strip()
    one.wait_until_succeeds(f"grep zombie /proc/{pid}/status")
    with one.watch("shop-fixed", "tick", suspend=True) as watch:
        t.assertEqual(watch.wait(timeout=60).pid, int(pid))
    one.succeed(f"kill {pid}")

with subtest("one thread is held, and goes on when its watch is removed"):
    watch = two.watch("shop0", line("shop.c", "handle(atoi"), capture=["length"], suspend="thread")
    send(two, "1")
    t.assertEqual(watch.wait(timeout=60)["length"], 4)
    assert is_ticking(two) and len(answers(two, 3)) == 3
    watch.remove()
    t.assertEqual(answers(two, 4)[-1], "1 4")
    assert not is_traced(two)

with subtest("later processes, their threads and children, and a library that they load"):
    with one.watch(
        "shop2", "tick", capture=["number"], suspend=True, condition="number == 2"
    ) as watch:
        one.succeed("(shop2 tick 5; echo $? >/tmp/status) &")
        tids = set()
        for _ in range(8):
            with watch.wait(timeout=60) as stop:
                tids.add(stop.tid)
        t.assertEqual(
            (one.wait_until_succeeds("grep . /tmp/status"), len(tids), watch.count()), ("0\n", 8, 8)
        )
    plugin = f"{PROGRAMS}/lib/libplugin.so"
    with one.watch(plugin, "restock", capture=["amount"], suspend=True) as watch:
        one.succeed(f"shop2 load {plugin} &")
        t.assertEqual(watch.wait(timeout=60).backtrace()[0]["binary"], plugin)

with subtest("a watch is removed while threads keep reaching it"):
    one.succeed("(shop2 tick 3000000000 || echo $? >/tmp/ended) &")
    for _ in range(5):
        with one.watch("shop2", "tick", suspend=True) as watch:
            watch.wait(timeout=60).resume()
    one.succeed("test ! -e /tmp/ended; kill $(pidof shop2)")
    t.assertEqual(one.wait_until_succeeds("grep . /tmp/ended"), "143\n")

with subtest("C++ and Rust"):
    with one.watch("bank0", "Account::withdraw", suspend=True, once=True) as watch:
        one.succeed("bank0 >/tmp/bank &")
        stop = watch.wait(timeout=60)
        t.assertEqual(
            stop.probe("*this"),
            {"owner": "someone with a name too long to be inline", "balance": 100},
        )
        t.assertEqual(stop.probe("this->deposit(1000L)"), 1100)
    t.assertEqual(one.wait_until_succeeds("grep '2 9' /tmp/bank && cat /tmp/bank"), "2 9\n2 9\n")
    with one.watch("farm0", "eat", suspend=True, once=True) as watch:
        one.succeed("farm0 >/dev/null 2>&1 &")
        stop = watch.wait(timeout=60)
        t.assertEqual(
            [stop.probe("food"), stop.probe("*self")], ["hay", {"name": "Zé", "weight": 100}]
        )

with subtest("a process that is held can be killed, and its machine shut down"):
    stop = one.watch("shop0", "tick", suspend=True).wait(timeout=60)
    one.kill_job("shop", "KILL")
    one.wait_until_fails("pidof shop0")
    refused("the process has ended", stop.probe, "1")
    stop.resume()
    two.watch("shop0", "tick", suspend=True).wait(timeout=60)
    two.shutdown(timeout=9)
