# Checks that a kernel module is built and loaded. The test in manual/machines.rs writes node.nix
# from an example in the manual, and copies in module/mine.c.
{
  nodes.machine = {
    imports = [ ./node.nix ];
    systemd.enable = false;
  };
  testScript = ''t.assertEqual(machine.succeed("cat /sys/module/mine/parameters/answer"), "42\n")'';
}
