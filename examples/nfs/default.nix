# Tests that one client's lock on an NFS file keeps a second client out, even after the server crashes.
let
  client.virtualisation.fileSystems."/data" = { device = "server:/"; fsType = "nfs4"; };
in
{
  name = "nfs";

  nodes.client1 = client;
  nodes.client2 = client;
  nodes.server.services.nfs = {
    server.enable = true;
    server.exports = "/srv/data *(rw,no_root_squash,no_subtree_check,fsid=0)";
    # The lease time decides how soon clients notice that the server has restarted. The grace time
    # is how long they then have to reclaim their locks.
    settings.nfsd = { lease-time = 10; grace-time = 30; };
  };

  testScript = ''
    def is_locked(client):
        status, _ = client.execute("flock --nonblock --conflict-exit-code 75 /data/lock true")
        t.assertIn(status, (0, 75))
        return status == 75

    start_all()
    for client in client1, client2:
        client.wait_for_unit("data.mount")

    with subtest("a lock keeps the other client out"):
        client1.succeed("systemd-run -u holder flock /data/lock sh -c 'touch /run/locked; sleep infinity'")
        client1.wait_for_file("/run/locked")
        assert is_locked(client2)

    with subtest("it survives a crash of the server"):
        client1.succeed("echo before > /data/file")
        server.crash()
        server.start()
        server.wait_for_unit("nfs-server")
        t.assertEqual(client2.succeed("cat /data/file"), "before\n")
        assert is_locked(client2)

    with subtest("the other client gets it once it is released"):
        client1.stop_job("holder")
        retry(lambda _: not is_locked(client2), timeout=300)
  '';
}
