# Tests that Debian's Redis loses no acknowledged write in a power cut. The script sets a watch,
# which is like a debugger's breakpoint. The watch suspends Redis just before or just after it syncs
# its append-only log, and the script cuts the power at that point.
{ pkgs, ... }:
{
  name = "durability";

  nodes.server = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.redis-server ];
    # After a crash, ext4 may have kept the log's new length but lost the new bytes, which then read
    # as zeros. Redis refuses to start with such a log, so redis-check-aof truncates it first.
    jobs.redis.exec = ''
      cd /var/lib/redis
      [ ! -d appendonlydir ] || echo y | redis-check-aof --fix appendonlydir/*.manifest
      exec redis-server --appendonly yes --appendfsync always
    '';
  };

  testScript = ''
    def stored():
        server.wait_until_succeeds("redis-cli ping | grep PONG", timeout=120)
        return sorted(server.succeed("redis-cli keys '*'").split())

    def hold_a_write(at):
        sync = server.watch("libc.so.6", "fdatasync", at=at, suspend=True)
        server.succeed("redis-cli set pending 2 >/tmp/reply &")
        stop = sync.wait(timeout=60)
        t.assertIn("flushAppendOnlyFile", [frame["function"] for frame in stop.backtrace()])
        # Redis has written the command to its log, but has not yet replied to the client.
        server.succeed("grep pending /var/lib/redis/appendonlydir/*.aof", "test ! -s /tmp/reply")

    t.assertEqual(stored(), [])
    server.succeed("redis-cli set promised 1")
  '';

  cases.before-the-sync = ''
    hold_a_write(at="entry")
    server.succeed("touch /other; sync /other")  # Makes ext4 commit the log's new length.
    server.crash()
    t.assertIn("promised", stored())
  '';
  cases.after-the-sync = ''
    hold_a_write(at="return")
    server.crash()
    t.assertEqual(stored(), ["pending", "promised"])
  '';
}
