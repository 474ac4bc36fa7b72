# Runs the manual's examples of watches, which report or suspend a program when it reaches a function.
# The test in manual/machines.rs writes example.py and deny.nix from docs/guides/watches.md.
{ pkgs, ... }:
let
  greetd = pkgs.runCommandCC "greetd" { } "mkdir -p $out/bin; cc -g -o $out/bin/greetd ${./greetd.c}";
in
{
  defaults.systemd.enable = false;
  nodes.client.environment.systemPackages = [ pkgs.curl ];
  nodes.server = {
    imports = [ ./deny.nix ];
    environment.systemPackages = [ greetd pkgs.openssh-server ];
    jobs.greetd.exec = "greetd >/run/answers";
  };
  testScript = ''
    start_all()
    server.wait_for_open_port(8080)

    ${builtins.readFile ./example.py}

    t.assertEqual(calls.events()[0]["path"], "/")
    with subtest("the commit was skipped, and its caller saw the failure"):
        server.wait_until_succeeds("grep 'POST 500' /run/answers", timeout=300)
        t.assertEqual(client.succeed("curl -sf http://server:8080/"), "0")

    with subtest("a package, a name and a directory are denied"):
        for copy in "/usr/local/bin/vault", "/opt/secrets/tool":
            server.succeed(f"install -D ${greetd}/bin/greetd {copy}")
        # Debian's sshd is stripped, and so has no `main`.
        exported = min(server.functions("/usr/sbin/sshd"))
        for binary, function in ("/usr/sbin/sshd", exported), ("vault", "main"), ("/opt/secrets/tool", "main"):
            t.assertRaisesRegex(MachineError, "monitoring.deny forbids", server.watch, binary, function)
  '';
}
