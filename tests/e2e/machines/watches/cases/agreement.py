# Checks that a watch captures the same values as gdb does at a breakpoint in the same place.
# It continues ../script.py, which defines the helpers and the machines `one` and `two`.
import json
import subprocess

OBSERVER = """
import gdb, json
seen = []

def plain(value):
    kind = value.type.strip_typedefs()
    if kind.code == gdb.TYPE_CODE_PTR:
        return value.string("utf-8") if int(value) else None
    if kind.name == "&str":
        return bytes(int(value["data_ptr"][at]) for at in range(int(value["length"]))).decode()
    return float(value) if kind.code == gdb.TYPE_CODE_FLT else int(value)

class Finish(gdb.FinishBreakpoint):
    def stop(self):
        self.rows.append([*self.row, plain(self.return_value)])

class Point(gdb.Breakpoint):
    def stop(self):
        names = [it.removesuffix(":string") for it in self.names if it != "return"]
        row = [plain(gdb.parse_and_eval(it)) for it in names]
        if "return" in self.names:
            finish = Finish(internal=True)
            finish.rows, finish.row = self.rows, row
        else:
            self.rows.append(row)

for place, names in json.load(open("wanted.json")):
    point = Point(place)
    point.names, point.rows = names, []
    seen.append(point.rows)
gdb.execute("run")
json.dump(seen, open("seen.json", "w"))
"""
SHOP = [
    ("handle", ["number", "text:string", "total"]),
    (
        "push",
        [
            "queue->length",
            "item->name:string",
            "item->weight",
            "item->flags",
            "item->tilt",
            "return",
        ],
    ),
    ("many", ["a", "b", "c", "d", "e", "f", "g", "h", "return"]),
    ("scale", ["value", "factor", "times", "return"]),
    ("factorial", ["n", "return"]),
    ("forward", ["number", "spare.slots[2]", "spare.state"]),
    (line("shop.c", "in the loop"), ["result"]),
]
BANK = [
    ("bank::Account::deposit(long)", ["amount", "this->balance"]),
    ("withdraw", ["amount"]),
    ("bank::Account::deposit", ["this->balance"]),
    ("transfer", ["amount", "from.balance"]),
    ("larger", ["a", "b", "return"]),
]
FARM = [
    ("farm::share", ["hay", "goats"]),
    (line("farm.rs", "gains"), ["grams", "self.weight"]),
]
PROGRAMS_AND_PLACES = {
    **dict.fromkeys(["shop0", "shop2", "shop-fixed"], SHOP),
    **dict.fromkeys(["bank0", "bank2"], BANK),
    "farm0": [*FARM, (line("farm.rs", "fetch_add"), ["food:string", "grams"])],
    "farm2": FARM,
}

Path("observer.py").write_text(OBSERVER)
for program, wanted in PROGRAMS_AND_PLACES.items():
    Path("wanted.json").write_text(json.dumps(wanted))
    Path("seen.json").unlink(missing_ok=True)
    words = [
        "gdb",
        "--nx",
        "--batch",
        "-x",
        "observer.py",
        "--args",
        f"{PROGRAMS}/bin/{program}",
        "work",
    ]
    said = subprocess.run(words, capture_output=True, text=True)
    assert Path("seen.json").exists(), said
    watches = [one.watch(program, place, capture=names) for place, names in wanted]
    one.succeed(f"{program} work 2>/dev/null")
    for watch, seen in zip(watches, json.loads(Path("seen.json").read_text()), strict=True):
        assert seen, (program, watch, said)
        t.assertEqual(rows(watch), list(map(tuple, seen)), (program, watch))
        t.assertEqual((watch.count(), watch.lost()), (len(seen), 0))
        watch.remove()
