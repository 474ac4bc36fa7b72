# The test writes node.nix from the manual, and copies in module/mine.c.
{
  nodes.machine = {
    imports = [ ./node.nix ];
    systemd.enable = false;
  };
  testScript = ''t.assertEqual(machine.succeed("cat /sys/module/mine/parameters/answer"), "42\n")'';
}
