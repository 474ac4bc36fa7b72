# A machine boots, and shuts down in order.
{
  name = "empty";

  nodes.machine = { };

  testScript = ''
    machine.wait_for_unit("multi-user.target")
    t.assertEqual(machine.succeed("systemctl is-system-running --wait"), "running\n")
    machine.shutdown()
  '';
}
