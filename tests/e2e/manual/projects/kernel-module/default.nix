# Checks that a kernel module is built and loaded, and that modprobe finds it. The test in
# manual/machines.rs writes node.nix from an example in the manual.
{
  nodes.machine = {
    imports = [ ./node.nix ];
    systemd.enable = false;
  };
  testScript = ''
    t.assertEqual(machine.succeed("cat /sys/module/mine/parameters/answer"), "42\n")
    t.assertEqual(machine.succeed("rmmod mine; modprobe mine answer=7; cat /sys/module/mine/parameters/answer"), "7\n")
  '';
}
