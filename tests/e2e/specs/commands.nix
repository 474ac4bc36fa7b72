# Tests how a script runs commands on a machine, and the machine's environment, files in /etc and jobs
# (background programs). contract.rs runs it on a guest and on a container.
{ pkgs, lib, ... }:
let
  note = pkgs.writeText "note" "from the store\n";
in
{
  nodes.machine = {
    imports = [ { environment.variables.COLOUR = lib.mkDefault "red"; } ];
    systemd.enable = false;
    environment.variables.COLOUR = "blue";
    environment.systemPackages = [ (pkgs.writeShellScriptBin "shout" "echo \"$1!\"") ];
    environment.etc = {
      "app/plain".text = "it's $plain\n";
      "app/secret" = { source = note; mode = "0600"; };
      "app/link".source = note;
      absent = lib.mkIf false { text = ""; };
    };
    jobs = {
      a = { exec = "echo $$ > /tmp/a"; after = [ "b" ]; };
      b.exec = "echo $$ > /tmp/b";
      doomed.exec = "echo alas; exit 3";
      flaky = { exec = "echo >> /tmp/tries; test $(wc -l < /tmp/tries) = 3"; restart = "on-failure"; };
      humble = {
        exec = [ "/bin/sh" "-c" "echo $(id -un) $WHO $COLOUR > /tmp/who" ];
        user = "nobody";
        environment.WHO = "me";
      };
    };
  };
  testScript = { nodes, ... }: ''
    from datetime import timedelta

    def refused(call, *args, **options):
        try:
            call(*args, **options)
        except Exception as error:
            return str(error)
        raise RuntimeError(f"{args} passed")

    def has_exited(job):
        """Whether the job has ended successfully and will not restart."""
        try:
            machine.wait_for_unit(job)
        except Exception as error:
            return f"the job {job} has exited" in str(error)
        return False

    assert machine.execute("echo out; echo err >&2; exit 5") == (5, "out\n")
    assert machine.execute("false | true")[0] == 1
    assert machine.execute("kill -9 $$")[0] == 137
    assert machine.execute("echo early; sleep 100", timeout=timedelta(seconds=2))[0] == 124
    assert machine.execute("sleep 100", check_output=False) == (-2, "")
    assert machine.succeed("sleep 100 & echo left", "echo $COLOUR") == "left\nblue\n"
    assert machine.succeed(r"printf 'a\377\0b'") == "a\ufffd\0b"
    assert machine.succeed("head -c 5000000 /dev/zero") == "\0" * 5000000
    assert machine.succeed("shout hey") == "hey!\n"
    assert "should have failed" in refused(machine.fail, "true")
    for call, command in [(machine.fail, "curl x 2>/dev/null | grep y"), (machine.wait_until_fails, "curl x")]:
        assert "curl was not found; add pkgs.curl to environment.systemPackages" in refused(call, command)
    assert machine.fail("command -v curl", "echo out; false | true", "grep -x bash /proc/$$/comm") == "out\n"
    assert "did not end within" in refused(machine.fail, "sleep 100", timeout=0.2)
    assert "did not succeed within" in refused(machine.wait_until_succeeds, "false", timeout=1)
    assert "port 9 of localhost did not open" in refused(machine.wait_for_open_port, 9, timeout=0.2)
    assert "no host 'elsewhere'" in refused(machine.wait_for_open_port, 9, "elsewhere")

    files = machine.succeed("cd /etc/app; cat plain secret; stat -c %a secret; readlink link")
    assert files == "it's $plain\nfrom the store\n600\n${note}\n", files
    assert open("${note}").read() == "from the store\n"
    machine.fail("test -e /etc/absent")

    assert machine.wait_until_succeeds("grep . /tmp/who") == "nobody me blue\n"
    machine.wait_until_succeeds("test $(cat /tmp/b) -lt $(cat /tmp/a)")
    retry(lambda _: has_exited("flaky"), timeout=120)
    machine.succeed("test $(wc -l < /tmp/tries) = 3")
    retry(lambda _: has_exited("b"), timeout=120)
    machine.wait_for_job("b")

    print("\x1b[31mprinted")
    # Dropping the page cache makes the guest read each program into memory pages that held another
    # program before. Every program must still run.
    programs = "find sed tar grep perl awk gzip diff ls sort dpkg"
    if "${nodes.machine.virtualisation.backend}" == "qemu":
        machine.succeed(f"for _ in 1 2 3; do for it in {programs}; do echo 3 >/proc/sys/vm/drop_caches; $it --version >/dev/null 2>&1 || test $? = 2; done; done")
  '';
}
