# Tests a guest that runs out of memory. The last line of the script is meant to fail, so that
# machines.rs can check the error message.
{
  nodes.machine = {
    systemd.enable = false;
    virtualisation.memorySize = 128;
  };
  testScript = ''
    with subtest("a machine that is nearly full and reads the same files again loses nothing"):
        available = "do { open my $f, q(/proc/meminfo); local $/; <$f> =~ /MemAvailable: +(\\d+)/; $1 }"
        machine.succeed(f"perl -e 'push @a, q(x) x 5e5 while {available} > 9000; open F, q(>/run/full); sleep' & echo $! >/run/pid")
        machine.wait_for_file("/run/full")
        machine.succeed("for _ in 1 2 3; do cat /usr/bin/{bash,perl,tar} /usr/lib/*/libcrypto.so* >/dev/null; done")
        machine.succeed("read pid </run/pid; kill $pid")

    # The kernel alone may thrash for a long time before it kills such a program. The agent that
    # `store` runs in the guest has to notice the thrashing, and trigger the OOM killer.
    hog = "perl -e 'push @a, q(x) x 1e4 while 1'"
    t.assertEqual(machine.execute(hog, timeout=120)[0], 137)
    machine.succeed(f"{hog} # the last", timeout=120)
  '';
}
