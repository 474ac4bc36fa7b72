# Reproduces a race condition on every run. Two cash machines each withdraw 80 from a balance of
# 100. The bug shows only if both read the balance before either writes it, and that window lasts a
# fraction of a millisecond. The script forces this order with watches, which are like a debugger's
# breakpoints: they suspend each program just before its write.
{ pkgs, ... }:
let
  withdraw = pkgs.mkDerivation {
    name = "withdraw";
    buildCommand = "mkdir -p $out/bin; cc -g -o $out/bin/withdraw ${./withdraw.c}";
  };
in
{
  name = "race";

  defaults = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.redis-server withdraw ];
  };
  nodes.east.jobs.bank.exec = "redis-server --protected-mode no";
  nodes.west = { };

  testScript = ''
    def race(flags):
        writes = [node.watch("withdraw", "write_balance", capture=["balance"], suspend=True, once=True) for node in machines]
        for node in machines:
            node.succeed(f"withdraw east 80 {flags} >/tmp/answer &")
        # Once both programs are suspended, both have read 100 and neither has written.
        stops = wait_for_all(writes, timeout=60)
        t.assertEqual([stop["balance"] for stop in stops], [20, 20])
        answers = []
        for stop in stops:
            stop.resume()
            answers.append(stop.machine.wait_until_succeeds("grep . /tmp/answer").strip())
        return answers

    start_all()
    east.wait_for_open_port(6379)
    east.succeed("redis-cli set balance 100")
  '';

  cases.pays-twice = ''t.assertEqual(race(""), ["paid", "paid"])'';
  cases.pays-once = ''t.assertEqual(race("--safe"), ["paid", "refused"])'';
}
