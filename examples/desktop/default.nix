# Tests a graphical program in a user's X session. The script types into an editor, reads the screen
# with OCR, and saves the text.
{ pkgs, ... }:
{
  name = "desktop";
  enableOCR = true;

  nodes.machine = {
    users.users.ada.isNormalUser = true;
    environment.systemPackages = [ pkgs.l3afpad ];
    services.displayManager.autoLogin.user = "ada";
    services.xserver = {
      enable = true;
      displayManager.sessionCommands = "l3afpad letter.txt &";
    };
  };

  testScript = ''
    machine.wait_for_x()
    machine.wait_for_window("letter.txt")
    machine.wait_for_text("Search")

    with subtest("what is typed shows on the screen"):
        machine.send_chars("Greetings from a virtual keyboard\n")
        machine.wait_for_text("from a virtual keyboard")
        machine.screenshot("editor")

    with subtest("the editor saves it as its user"):
        machine.send_key("ctrl-s")
        text = machine.wait_until_succeeds("grep . ~ada/letter.txt")
        t.assertEqual(text, "Greetings from a virtual keyboard\n")
        t.assertEqual(machine.succeed("stat -c %U ~ada/letter.txt"), "ada\n")
  '';
}
