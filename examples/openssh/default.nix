# Tests that OpenSSH lets a user log in with her own key, and refuses other keys and other accounts.
{
  name = "openssh";

  nodes.machine = {
    services.openssh.enable = true;
    services.openssh.settings.PasswordAuthentication = false;
    users.users.ada.isNormalUser = true;
  };

  testScript = ''
    def ssh(key, user):
        return f"ssh -i {key} -o BatchMode=yes -o StrictHostKeyChecking=accept-new {user}@localhost id -un"

    machine.wait_for_unit("sshd")
    machine.succeed(
        "ssh-keygen -q -t ed25519 -N \"\" -f right",
        "ssh-keygen -q -t ed25519 -N \"\" -f wrong",
        "install -D -o ada right.pub ~ada/.ssh/authorized_keys",
    )

    with subtest("her key lets her in"):
        t.assertEqual(machine.succeed(ssh("right", "ada")), "ada\n")
        machine.wait_for_console_text("Accepted publickey for ada", timeout=300)

    with subtest("another key is refused"):
        t.assertIn("Permission denied (publickey)", machine.fail(ssh("wrong", "ada") + " 2>&1"))

    with subtest("her key opens no other account"):
        t.assertIn("Permission denied (publickey)", machine.fail(ssh("right", "root") + " 2>&1"))
  '';
}
