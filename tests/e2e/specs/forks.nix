# Tests that a fork copies the whole state of a test: memory, disks, frames in flight, network faults
# and the script's variables. Each case is a scenario that runs in its own fork, after `testScript`.
# The cases `one` and `two` make the same checks, and overwrite what they have checked. If the forks
# shared any state, the second case to run would fail.
{ lib, ... }:
let
  check = ''
    assert (token, words.count, double(4), clock < time.time()) == (kept.read_text(), 2, 8, True)
    assert datetime.now(UTC) > began and elapsed >= 0.2 and page == b"hello\n"
    assert a.succeed("cat /run/ram /root/disk; head -c 32 /dev/vdb") == token * 3
    a.succeed("echo spoilt | tee /run/ram /root/disk > /dev/vdb")
    kept.write_text("spoilt")
    words.count += 1

    with subtest("a frame that was in flight arrives"):
      b.wait_until_succeeds("grep first /run/heard", timeout=120)
    with subtest("faults, and machines that do not run"):
      assert paused.execute("true", timeout=0.2)[0] == 124 and not off.is_up()
      paused.resume()
      paused.fail("timeout 1 bash -c ': > /dev/tcp/192.168.1.2/8'")
      net.heal()
      paused.succeed(": > /dev/tcp/192.168.1.2/8")
      assert off.succeed("cat /root/synced") == token
    a.succeed("echo second > /run/say")
    b.wait_until_succeeds("grep second /run/heard", timeout=120)
    assert b.succeed("cat /run/heard") == "first\nsecond\n"
    with subtest("time and chance"):
      assert abs(float(a.succeed("date +%s")) - float(off.succeed("date +%s"))) < 10
      assert "at the set-up" in b.get_console_log() and fetch() == page
      drawn = [m.succeed("od -An -N16 -tx8 /dev/urandom") for m in (a, b, paused)]
      (driver.out_dir / "drawn").write_text("".join(drawn) + f"{random.random()}\n")
  '';
  listen = port: body: "perl -MIO::Socket::INET -e '$| = 1; $s = IO::Socket::INET->new(LocalPort => ${toString port}, Listen => 9); while ($c = $s->accept) { ${body} }'";
in
{
  name = "forks";
  defaults.systemd.enable = false;
  defaults.virtualisation.emptyDiskImages = [ 1 ];
  nodes = { a = { }; off = { }; paused = { }; };
  nodes.b.jobs.hear.exec = "${listen 7 "print while <$c>"} > /run/heard";
  nodes.b.jobs.greet.exec = listen 8 "print $c qq(hello\\n); close $c";
  testScript = ''
    import random, socket, time, types, uuid
    from datetime import UTC, datetime
    from pathlib import Path
    token, began, clock, kept = uuid.uuid4().hex, datetime.now(UTC), time.time(), Path("/tmp/kept")
    words = types.SimpleNamespace(count=1)
    def double(number): return 2 * number
    def fetch(): return socket.create_connection(("127.0.0.1", port)).makefile("rb").read()
    time.sleep(0.2)
    elapsed = time.time() - clock
    kept.write_text(token)
    (driver.out_dir / "set-up").write_text("once")

    start_all()
    a.copy_from_host(kept, "/run/ram")
    a.succeed("cat /run/ram | tee /root/disk > /dev/vdb")
    off.succeed(f"printf {token} > /root/synced; sync")
    off.crash()
    b.succeed("echo at the set-up > /dev/console")
    b.wait_for_open_port(7)
    b.wait_for_open_port(8)
    port = b.forward_port(0, 8)
    page = fetch()
    a.succeed("mkfifo /run/say; exec 3> /dev/tcp/b/7 4<> /run/say; cat <&4 >&3 &")
    paused.pause()
    # The paused machine cannot read this request, so the request is still in a socket at the fork.
    assert paused.execute("true", timeout=0.2)[0] == 124
  '';
  cases =
    let
      # Leaves the word "first" in a delayed frame in the switch, and then cuts the path so that TCP
      # cannot retransmit it. So `b` hears the word only if the fork carries the frame.
      # `wait_for_packet` returns once the switch has queued the frame.
      send = ''
        words.count += 1
        net.delay(a, b, ms=4000)
        a.succeed("echo first > /run/say; until grep -q ' 00000006:' /proc/net/tcp; do :; done")
        net.wait_for_packet(a, b, port=7, protocol="tcp")
        net.heal()
        net.cut(a, b)
        net.partition([paused], [b])
        b.succeed("test ! -s /run/heard")
      '';
    in
    lib.genAttrs [ "one" "two" ] (name: [ send "${check}# ${name}" ]) // { other = "assert words.count == 1"; };
}
