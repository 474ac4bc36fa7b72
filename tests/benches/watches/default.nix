# Saves the seconds for each hit, of each way of watching, in turn in one guest.
{ pkgs, ... }:
let
  ticks = pkgs.mkDerivation {
    name = "ticks";
    buildCommand = "mkdir -p $out/bin; cc -g -O2 -o $out/bin/ticks ${./ticks.c}";
  };
in
{
  nodes.machine = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.gdb ticks ];
  };
  testScript = ''
    import json, re

    def each(count, before=""):
        output = machine.succeed(f"{before} ticks {count}")
        return float(re.search(r"seconds: (.*)", output)[1]) / count, output

    def watched(**options):
        with machine.watch("ticks", "tick", **options) as watch:
            seconds, _ = each(100_000)
            t.assertEqual((watch.count(), watch.lost(), len(watch.events())), (100_000, 0, 100_000))
        return seconds

    def gdb():
        seconds, output = each(2000, "gdb -nx -batch -ex 'break tick' -ex 'ignore 1 9999' -ex run -ex 'info breakpoints' --args")
        t.assertIn("already hit 2000 times", output)
        return seconds

    ways = {
        "gdb": gdb,
        "counting": watched,
        "capturing": lambda: watched(capture=["number", "text:string", "return"]),
    }
    rounds = [{name: way() for name, way in ways.items()} for _ in range(5)]
    (driver.out_dir / "seconds.json").write_text(json.dumps(rounds))
  '';
}
