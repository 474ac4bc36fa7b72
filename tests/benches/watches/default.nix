# Times a function call under gdb, under a counting watch and under a capturing watch. The three
# alternate in one guest, and the seconds per call are saved to `seconds.json`.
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

    def time_per_call(count, before=""):
        output = machine.succeed(f"{before} ticks {count}")
        return float(re.search(r"seconds: (.*)", output)[1]) / count, output

    def watched(**options):
        with machine.watch("ticks", "tick", **options) as watch:
            seconds, _ = time_per_call(100_000)
            t.assertEqual((watch.count(), watch.lost(), len(watch.events())), (100_000, 0, 100_000))
        return seconds

    def gdb():
        seconds, output = time_per_call(2000, "gdb -nx -batch -ex 'break tick' -ex 'ignore 1 9999' -ex run -ex 'info breakpoints' --args")
        t.assertIn("already hit 2000 times", output)
        return seconds

    methods = {
        "gdb": gdb,
        "counting": watched,
        "capturing": lambda: watched(capture=["number", "text:string", "return"]),
    }
    rounds = [{name: method() for name, method in methods.items()} for _ in range(5)]
    (driver.out_dir / "seconds.json").write_text(json.dumps(rounds))
  '';
}
