# Checks the values that watches capture from running programs.
# It continues ../script.py, which defines the helpers and the machines `one` and `two`.


def seen(program, place, capture, command=None, **keywords):
    with one.watch(program, place, capture=capture, **keywords) as watch:
        one.succeed(command or f"{program} work 2>/dev/null")
    return rows(watch)


with subtest("a watch outlasts a fork, and sees a process that was running"):
    send(one, "2nd")
    answers(one, 2)
    pid = int(one.succeed("pidof shop0"))
    t.assertEqual(
        inherited.events(), [{"item->name:string": it, "pid": pid} for it in ["1st", "2nd"]]
    )
    t.assertEqual(inherited.events()[0]["item->name"], "1st")

with subtest("formats, null pointers and conditions"):
    capture = ["queue->label:string", "queue->head->name:string", "queue->head->next->weight"]
    t.assertEqual(
        seen("shop2", "push", capture),
        [("incoming", None, None), ("incoming", "anvil", None), ("incoming", "bücher", 300)],
    )
    capture = ["bytes:bytes(length)", "bytes:string", "bytes[2]", "*bytes", "spare.label:string"]
    t.assertEqual(seen("shop2", "sum", capture), [(b"a\0b", "a", 98, 97, "spare")])
    condition = "'text' in arg1:string and return < 0 && number & 1 == 1"
    t.assertEqual(seen("shop2", "handle", ["arg0", "return"], condition=condition), [(1, -7)])
    capture = ["arg0:i32", "arg1:string", "return:i32", "total"]
    t.assertEqual(seen("shop-bare", "handle", capture)[0], (-1, "", -2, -1))

with subtest("a call counts once, whatever its code looks like"):
    for program in ["shop0", "shop2"]:
        t.assertEqual(seen(program, "countdown", ["left"]), [(4,)])
        t.assertEqual(
            seen(program, "forward", ["number", "return", "spare.length"]),
            [(0, -7, 0), (1, -5, 0), (2, -3, 0)],
        )
        t.assertEqual(seen(program, line("shop.c", "/* inlined"), ["number"]), [(3,), (4,)])
        t.assertEqual(
            seen(program, line("shop.c", "in the loop"), ["result"]), [(0,), (191,), (188,)]
        )

with subtest("C++ and Rust, whose exceptions and panics pass a watch on a return"):
    owner = "someone with a name too long to be inline"
    for level in "02":
        capture = ["from.owner:string", "amount", "return", "bank::operations"]
        t.assertEqual(
            seen(f"bank{level}", "transfer", capture), [(owner, 60, 40, 3), (owner, 40, 0, 3)]
        )
        t.assertEqual(seen(f"farm{level}", "share", ["goats", "return"]), [(4, 3), (-3, -4)])
        capture = ["self.name:string", "food:string", "self.weight", "FED"]
        t.assertEqual(
            seen(f"farm{level}", "Goat::eat", capture, at="return"),
            [("Zé", "hay", 100, 3), ("Zé", "", 105, 3), ("Zé", "thistles", 105, 11)],
        )

with subtest("elements, and floating-point registers without types"):
    capture = ["sacks[1]", "sacks:bytes", "names[1]:string"]
    t.assertEqual(seen("farm0", "feed", capture), [(2000, b"\xe8\3\0\0\xd0\7\0\0", "bb")])
    capture = ["arg0:f64", "arg1:f32", "return:f64"]
    t.assertEqual(seen("shop-bare", "scale", capture, "shop-bare print"), [(1.0, 2.0, 6.0)])

with subtest("a function that returns twice is left to do so"):
    t.assertIn(
        (0,), seen("libc.so.6", "__sigsetjmp", ["return:i32"], "bash -c 'f() { return 0; }; f'")
    )

with subtest("libraries, of which one is stripped"):
    library = f"{PROGRAMS}/lib/libstock.so"
    t.assertEqual(seen(library, "restock", ["amount", "stock"], "shop2 work"), [(2, 40)])
    opened = seen(
        "libc.so.6",
        "mkdir",
        ["arg0:string", "arg1:u16", "return:i32"],
        "mkdir -m 700 /tmp/new; ! mkdir /",
    )
    t.assertEqual(opened, [("/tmp/new", 0o700, 0), ("/", 0o777, -1)])

with subtest("a program that the machine has written itself"):
    one.succeed(f"cp {PROGRAMS}/bin/shop2 '/root/a copy'")
    t.assertEqual(seen("/root/a copy", "countdown", ["left"], "'/root/a copy' work"), [(4,)])

with subtest("threads and children"), one.watch("shop2", "tick", capture=["number"]) as ticks:
    one.succeed("shop2 tick 2500")
    events = ticks.events()
    t.assertEqual((ticks.count(), ticks.lost(), len({it.pid for it in events})), (20_000, 0, 2))
    for tid in {it.tid for it in events}:
        t.assertEqual([it["number"] for it in events if it.tid == tid], list(range(2500)))

with (
    subtest("hits that find no room are counted"),
    one.watch("shop2", "tick", capture=["spare.label:string"]) as ticks,
):
    monitor = one.succeed("grep -la '^@store-agent.monitor' /proc/[0-9]*/cmdline || true").split(
        "/"
    )[2]
    one.succeed(f"kill -STOP {monitor}; shop2 tick 2500; kill -CONT {monitor}")
    t.assertEqual((ticks.count(), len(ticks.events()) + ticks.lost()), (20_000, 20_000))
    t.assertGreater(ticks.lost(), 0)

with subtest("a watch ends with its machine, and keeps what it has seen"):
    send(one, "3rd")
    answers(one, 3)
    one.crash()
    t.assertEqual(inherited.count(), 3)
    t.assertEqual([inherited.wait()["item->name"] for _ in range(3)], ["1st", "2nd", "3rd"])
    refused("no further event can come at push on one: the machine has gone off", inherited.wait)
    assert not one.is_up()
