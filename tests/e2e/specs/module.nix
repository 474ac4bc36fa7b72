{
  nodes.machine = { config, ... }: {
    systemd.enable = false;
    boot.extraModulePackages = [ (config.boot.kernelPackages.buildModule { name = "answer"; src = ./module; }) ];
    boot.kernelModules = [ "answer" ];
  };
  testScript = ''
    t.assertEqual(machine.succeed("cat /sys/module/answer/parameters/answer"), "42\n")
    t.assertEqual(machine.succeed("rmmod answer; modprobe answer answer=7; cat /sys/module/answer/parameters/answer"), "7\n")
  '';
}
