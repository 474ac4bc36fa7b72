# Checks the calls that list a program's functions, variables, types and lines.
# It continues ../script.py, which defines the helpers and the machines `one` and `two`.

handle = one.functions("shop2")["handle"]
t.assertEqual(f"{Path(handle['file']).name}:{handle['line']}", line("shop.c", "int handle("))
t.assertEqual(
    handle["parameters"],
    [{"name": "number", "type": "int"}, {"name": "text", "type": "const char *"}],
)
t.assertEqual(handle["returns"], "int")
t.assertEqual([one.functions("shop2")["twice"][it] for it in ["address", "inlined"]], [None, 3])

variables = one.variables("shop-fixed")
t.assertEqual([variables["spare"][it] for it in ["type", "size"]], ["queue", 48])
t.assertEqual(variables["own"]["address"], None)
types = one.types("shop-fixed")
t.assertEqual(types["state"]["values"], {"IDLE": 0, "BUSY": 7, "BROKEN": -2})
t.assertEqual(types["queue"]["members"][2], {"name": "label", "type": "char[8]", "offset": 16})
(lines,) = one.lines("shop0", "shop.c").values()
marked = [int(line("shop.c", it).split(":")[1]) for it in ["in the loop", "a comment"]]
t.assertEqual([it in lines for it in marked], [True, False])

deposits = one.functions("bank0", "deposit")
t.assertEqual(list(deposits), ["bank::Account::deposit", "river::deposit"])
overloads = [deposits["bank::Account::deposit"], *deposits["bank::Account::deposit"]["others"]]
t.assertEqual(len(overloads), 2)
t.assertIn("bank::Account::deposit(long)", [it["signature"] for it in overloads])
t.assertIn("bank::operations", one.variables("bank0"))
t.assertEqual(list(one.functions("farm0", "*Goat*::eat")), ["<farm::Goat as farm::Eats>::eat"])
t.assertEqual(one.variables("farm0")["farm::FED"]["size"], 8)
t.assertEqual(
    {it["name"] for it in one.types("farm0")["farm::Goat"]["members"]}, {"name", "weight"}
)

# Debian's programs are stripped.
t.assertEqual(one.functions("libc.so.6")["fsync"]["parameters"], None)
t.assertIn("shell_name", one.variables("bash"))
