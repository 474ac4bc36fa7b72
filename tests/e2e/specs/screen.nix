# Tests reading a guest's screen and typing on its keyboard. No option turns on the graphics card:
# the guest gets one because the script uses the screen.
{ pkgs, ... }:
{
  enableOCR = true;
  nodes.machine = {
    systemd.enable = false;
    jobs.prompt.exec = ''
      exec </dev/tty1 >/dev/tty1
      printf '\033[2J\033[H\n  Please state your business\n\n'
      IFS= read -r line
      echo "$line" > /tmp/typed
    '';
  };
  testScript = ''
    import string

    machine.wait_until_tty_matches("1", "state your business")
    machine.wait_for_text("state your bus")
    machine.send_chars(string.printable[:95] + "x")
    machine.send_key("backspace")
    machine.send_key("ret")
    t.assertEqual(machine.wait_until_succeeds("grep . /tmp/typed"), string.printable[:95] + "\n")
    t.assertIn("0123456789abc", machine.get_tty_text("1"))
    t.assertRaisesRegex(MachineError, "no key", machine.send_chars, "é")
    t.assertRaisesRegex(MachineError, "nosuch", machine.send_key, "nosuch")
    t.assertRaisesRegex(AssertionError, "(?s)did not appear.*business", machine.wait_until_tty_matches, 1, "absent", timeout=2)
    t.assertNotIn("cloud", machine.succeed("uname -r"))
    machine.screenshot("the <screen>")
  '';
}
