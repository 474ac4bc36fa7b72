# Checks the errors for watches that cannot be set, and the limits of a watch.
# It continues ../script.py, which defines the helpers and the machines `one` and `two`.

for pattern, binary, place, keywords in [
    ("there is no 'nothing' on its PATH", "nothing", "main", {}),
    ("no 'libselinux.so' .*; did you mean 'libselinux.so.1'", "libselinux.so", "getcon", {}),
    ("is a script for `/bin/sh`", "zcat", "main", {}),
    ("/etc/passwd is not a program", "/etc/passwd", "main", {}),
    ("has no function 'handel'; did you mean 'handle'", "shop0", "handel", {}),
    ("only imports puts; watch it in the library", "bank0", "puts", {}),
    ("has no function 'copy_reg'.*it is stripped.*--variant debug=coreutils", "cp", "copy_reg", {}),
    (
        "twice is inlined wherever.*watch one of its lines.*--variant debug=programs",
        "shop2",
        "twice",
        {},
    ),
    (
        "`at` at shop.c:.*optimised out there.*debug=",
        "shop2",
        line("shop.c", "in the loop"),
        {"capture": ["at"]},
    ),
    ("`return` at eat: it is optimised out", "farm2", "eat", {"capture": ["return"]}),
    ("cannot find the text in that type", "farm0", "feed", {"capture": ["note:string"]}),
    ("cannot find the elements of that type", "farm0", "feed", {"capture": ["shared[0]"]}),
    ("it is an IFUNC", "libc.so.6", "strlen", {}),
    ("may be any of these: bank::Account::deposit, river::deposit", "bank0", "deposit", {}),
    (
        r"has no code for line \d+ of shop.c; nearest lines with code: \d+ and \d+",
        "shop0",
        line("shop.c", "a comment"),
        {},
    ),
    ("no code from a file 'shops.c'; did you mean 'shop.c'", "shop0", "shops.c:3", {}),
    (
        "has no debug information, which a watch on a line needs; .*--variant debug=",
        "shop-bare",
        "shop.c:23",
        {},
    ),
    (
        "its parameters are arg0, arg1.*no debug information",
        "shop-bare",
        "handle",
        {"capture": ["number"]},
    ),
    (r"there is no arg2 in handle\(number, text\)", "shop0", "handle", {"capture": ["arg2"]}),
    ("no variable 'totl' there; did you mean 'total'", "shop0", "handle", {"capture": ["totl"]}),
    ("no member 'size' there, only: length, head", "shop0", "push", {"capture": ["queue->size"]}),
    ("it is not a number", "shop0", "push", {"capture": ["*queue"]}),
    ("result is a local variable", "shop0", "sum", {"capture": ["result"]}),
    ("a thread-local variable", "shop0", "sum", {"capture": ["own"]}),
    ("tick returns nothing", "shop0", "tick", {"capture": ["return"]}),
    ("only a function returns", "shop0", line("shop.c", "in the loop"), {"at": "return"}),
    ("string at a pointer, write `NAME:string`", "shop0", "handle", {"condition": 'text == "ab"'}),
    ("cannot read `number = 1`", "shop0", "handle", {"condition": "number = 1"}),
]:
    refused(pattern, one.watch, binary, place, **keywords)
refused("has no debug information, which types", one.types, "bash")

with subtest("the processor's breakpoints"):
    watches = [one.watch("shop2", it, suspend=True) for it in ["push", "many", "scale", "sum"]]
    refused("5 of the processor's 4 breakpoints", one.watch, "shop2", "tick", suspend=True)
    watches[0].remove()
    one.watch("shop2", "tick", suspend=True)

with subtest("monitoring.deny"):
    for binary, place in [("shop2", "main"), ("bank0", "main"), (f"{PROGRAMS}/bin/bank2", "main")]:
        refused("monitoring.deny forbids", two.watch, binary, place)
    exits = two.watch("libc.so.6", "exit", capture=["arg0:i32"], condition="arg0:i32 == 1")
    looks = two.watch(f"{PROGRAMS}/lib/libstock.so", "restock")
    restocks = two.watch(f"{PROGRAMS}/lib/libstock.so", "restock", suspend=True)
    two.succeed("shop2 work", "shop-fixed work", "! gzip /nothing", "! cat /nothing")
    t.assertEqual((exits.count(), looks.count(), restocks.count()), (1, 0, 0))
