# Redis, as Debian ships it, is held between writing to its log and syncing that, and the machine
# loses power there. Nothing that a client was promised may be gone afterwards.
{ pkgs, ... }:
{
  name = "durability";

  nodes.server = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.redis-server ];
    # ext4 may keep the log's new length and lose the new bytes. Redis refuses to start on those
    # zeros, so they are cut off first.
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
        # The command is in the log, and the client has heard nothing.
        server.succeed("grep pending /var/lib/redis/appendonlydir/*.aof", "test ! -s /tmp/reply")

    t.assertEqual(stored(), [])
    server.succeed("redis-cli set promised 1")
  '';

  cases.before-the-sync = ''
    hold_a_write(at="entry")
    server.succeed("touch /other; sync /other")  # This commits the new length.
    server.crash()
    t.assertIn("promised", stored())
  '';
  cases.after-the-sync = ''
    hold_a_write(at="return")
    server.crash()
    t.assertEqual(stored(), ["pending", "promised"])
  '';
}
