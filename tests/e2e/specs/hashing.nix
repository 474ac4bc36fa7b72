# Tests that eight guests can read the same store files at the same time, and get the right contents.
{ pkgs, lib, ... }:
let
  data = pkgs.runCommand "data" { } ''
    mkdir $out; cd $out
    seq 1000000 > large
    seq 100000 | split -l 250 - small
    sha256sum * > $TMPDIR/sums; mv $TMPDIR/sums .
  '';
in
{
  defaults.systemd.enable = false;
  nodes = lib.genAttrs (map (n: "m${toString n}") (lib.range 1 8)) (_: { });
  testScript = ''
    from concurrent.futures import ThreadPoolExecutor

    start_all()
    check = lambda machine: machine.succeed("cd ${data}; sha256sum -c sums | grep -c OK")
    t.assertEqual(list(ThreadPoolExecutor(8).map(check, machines)), ["401\n"] * 8)
  '';
}
