# The smallest useful test: one machine boots with systemd, and shuts down cleanly.
{
  name = "empty";

  nodes.machine = { };

  testScript = ''
    machine.wait_for_unit("multi-user.target")
    t.assertEqual(machine.succeed("systemctl is-system-running --wait"), "running\n")
    machine.shutdown()
  '';
}
