{
  enableOCR = true;
  nodes.machine = {
    users.users.ada.isNormalUser = true;
    services.xserver.enable = true;
    services.xserver.displayManager.sessionCommands = "xterm -T Workbench -fa DejaVuSansMono -fs 14 -e sh &";
    services.displayManager.autoLogin.user = "ada";
  };
  testScript = ''
    machine.wait_for_x()
    machine.wait_for_window("^Workbench$")
    machine.wait_for_text(r"\$")
    machine.send_chars("id -un > /tmp/who; echo Good morning | tr a-z A-Z\n")
    machine.wait_for_text("GOOD MORNING")
    t.assertEqual(machine.succeed("cat /tmp/who"), "ada\n")
    machine.screenshot("desktop")
  '';
}
