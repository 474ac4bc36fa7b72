# Tests a machine with systemd: its units, its jobs (background programs, which become units), its users,
# and services from Debian's packages. contract.rs runs it on a guest and on a container.
{ pkgs, lib, ... }:
let
  key = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIOMqqnkVzrm0SdG6UOoqKLsabgH5C9okWi0dh2l9GKJl ada";
  hardware = { config, ... }: {
    config = lib.mkIf (config.virtualisation.backend == "qemu") {
      boot.kernel.sysctl."kernel.pid_max" = 40000;
      boot.kernelModules = [ "dummy" ];
      virtualisation.emptyDiskImages = [ 64 ];
      virtualisation.fileSystems."/mnt/my disk" = { device = "/dev/vdb"; autoFormat = true; };
    };
  };
in
{
  nodes.machine = {
    environment.variables.COLOUR = "blue";
    environment.etc.owned = { text = "x"; user = "ada"; group = "staff"; mode = "0640"; };
    users.groups.crew = { gid = 2000; members = [ "nobody" ]; };
    users.users.ada = {
      isNormalUser = true;
      extraGroups = [ "crew" "wheel" ];
      password = "it's $ecret";
      linger = true;
      openssh.authorizedKeys.keys = [ key ];
    };
    users.users.svc = { uid = 321; home = "/var/lib/svc"; createHome = true; };
    boot.kernel.sysctl."net.ipv4.ip_default_ttl" = 40;
    imports = [ hardware ];

    services.openssh.enable = true;
    services.nginx = {
      enable = true;
      virtualHosts.localhost = {
        root = pkgs.writeTextFile { name = "site"; text = "welcome"; destination = "/index.html"; };
        locations."/proxy".proxyPass = "http://127.0.0.1:8080/";
      };
    };
    services.httpd = {
      enable = true;
      virtualHosts.localhost = {
        listen = [ { port = 8080; } ];
        documentRoot = pkgs.writeTextFile { name = "back"; text = "behind"; destination = "/index.html"; };
      };
    };

    jobs = {
      ticker = { exec = "echo \"100% $COLOUR\n$USER\"; exec sleep infinity"; user = "svc"; restart = "always"; };
      words.exec = [ "touch" "/tmp/a $b %c" ];
      doomed.exec = "echo alas; exit 3";
    };
    systemd.tmpfiles.rules = [ "d /run/made 0750 ada -" ];
    systemd.services = {
      once = { wantedBy = [ "multi-user.target" ]; serviceConfig.Type = "oneshot"; script = "echo $WHO > /tmp/once"; environment.WHO = "a \"b\" %"; };
      quitter = { wantedBy = [ "multi-user.target" ]; script = "exit 0"; };
      childless = { wantedBy = [ "multi-user.target" ]; serviceConfig.Type = "forking"; script = "exit 0"; };
      later.script = "sleep infinity";
      broken = { serviceConfig.Type = "oneshot"; script = "echo it went wrong; exit 7"; };
      needy = { requires = [ "broken.service" ]; after = [ "broken.service" ]; script = "true"; };
      timed.script = "touch /tmp/timed";
      nginx.preStart = "touch /tmp/added-to-nginx";
    };
    systemd.timers.timed = { wantedBy = [ "timers.target" ]; timerConfig = { OnActiveSec = 1; AccuracySec = "10ms"; }; };
    systemd.user.services.mine = { wantedBy = [ "default.target" ]; script = "sleep infinity"; };
  };

  testScript = { nodes, ... }: ''
    import threading, urllib.request

    def refused(call, *args, **options):
        with t.assertRaises(Exception) as caught:
            call(*args, **options)
        return str(caught.exception)

    def check(command, expected):
        t.assertEqual(machine.succeed(command).strip(), expected)

    machine.wait_for_unit("multi-user.target")
    machine.wait_for_unit("network-online.target")
    # Until the script runs its first command, the agent that `store` runs in the machine learns a
    # unit's state from the journal alone. So this check has to come before any command.
    t.assertIn("has exited; it has Type=forking", refused(machine.wait_for_unit, "childless"))

    with subtest("units"):
        check("cat /proc/1/comm", "systemd")
        machine.wait_until_succeeds("systemctl is-failed doomed")
        check("systemctl --failed --plain --no-legend | cut -d' ' -f1", "doomed.service")
        machine.wait_for_unit("once")
        check("cat /tmp/once", 'a "b" %')
        machine.succeed("systemd-run --unit=transient --service-type=oneshot true")
        machine.wait_for_unit("transient")
        machine.wait_until_fails("systemctl is-active quitter")
        for call in [machine.wait_for_unit, machine.wait_for_job]:
            t.assertIn("has exited; it has Type=simple", refused(call, "quitter"))
        machine.wait_for_file("/tmp/timed")
        check("stat -c '%U %a' /run/made", "ada 750")

        threading.Timer(1, machine.start_job, ["later"]).start()
        machine.wait_for_unit("later.service")
        t.assertEqual(machine.stop_job("later")[0], 0)
        machine.require_unit_state("later", "inactive")
        for unit, state in [("later", "it is inactive (dead)"), ("typo", "systemd has no such unit")]:
            why = refused(machine.wait_for_unit, unit, timeout=0.5)
            t.assertIn(f"did not start within 500ms: {state}", why)
        machine.systemctl("start needy")
        t.assertIn("has failed", refused(machine.wait_for_unit, "broken"))
        t.assertIn("Dependency failed", refused(machine.wait_for_unit, "needy"))
        t.assertIn("masked", refused(machine.wait_for_unit, "tmp.mount"))
        t.assertEqual(machine.get_unit_info("broken")["ExecMainStatus"], "7")
        machine.wait_for_console_text("it went wrong")

        machine.wait_for_unit("mine", "ada")
        t.assertEqual(machine.systemctl("is-active mine", "ada"), (0, "active\n"))

    with subtest("jobs"):
        machine.wait_for_job("ticker")
        machine.wait_until_fails("systemctl is-active words")
        machine.wait_for_job("words")
        t.assertIn("has exited", refused(machine.wait_for_unit, "words"))
        machine.succeed("test -e '/tmp/a $b %c'")
        t.assertIn("has failed", refused(machine.wait_for_job, "doomed"))
        before = machine.get_unit_property("ticker", "MainPID")
        machine.kill_job("ticker", "KILL")
        machine.wait_for_job("ticker")
        t.assertNotIn(machine.get_unit_property("ticker", "MainPID"), [before, "0"])

    with subtest("users"):
        check("id ada", "uid=1000(ada) gid=1000(ada) groups=1000(ada),27(sudo),2000(crew)")
        check("stat -c '%U:%G %a' /etc/owned /home/ada /var/lib/svc | xargs", "ada:staff 640 ada:ada 700 svc:svc 700")
        check("""su - ada -c 'echo "it'"'"'s \\$ecret" | sudo -S -p "" id -u; echo $COLOUR'""", "0\nblue")
        machine.fail("su - ada -c 'echo wrong | sudo -kS true'")
        machine.succeed("pwck -qr; grpck -r")

    with subtest("services"):
        for unit in ["sshd", "nginx", "httpd"]:
            machine.wait_for_unit(unit)
        machine.succeed("test -e /tmp/added-to-nginx; grep ada /etc/ssh/authorized_keys.d/ada")
        machine.succeed("ssh-keygen -qN \"\" -f /tmp/id -t ed25519")
        login = "ssh -i /tmp/id -o StrictHostKeyChecking=no -o BatchMode=yes ada@machine id -un"
        machine.fail(login)
        machine.succeed("cat /tmp/id.pub >> /etc/ssh/authorized_keys.d/ada")
        check(login, "ada")
        port = machine.forward_port(0, 80)
        for path, page in [("", b"welcome"), ("proxy", b"behind")]:
            t.assertEqual(urllib.request.urlopen(f"http://localhost:{port}/{path}").read(), page)

    with subtest("a reboot"):
        machine.succeed("mkdir -p '/mnt/my disk'; echo kept > '/mnt/my disk/file'; echo edited > /etc/owned")
        boot = machine.succeed("cat /proc/sys/kernel/random/boot_id")
        machine.reboot()
        t.assertNotEqual(machine.succeed("cat /proc/sys/kernel/random/boot_id"), boot)
        check("cat '/mnt/my disk/file' /etc/owned /proc/sys/net/ipv4/ip_default_ttl | xargs", "kept edited 40")
  '' + lib.optionalString (nodes.machine.virtualisation.backend == "qemu") ''
    check("cat /proc/sys/kernel/pid_max", "40000")
    machine.succeed("grep ^dummy /proc/modules; mountpoint '/mnt/my disk'")
  '';
}
