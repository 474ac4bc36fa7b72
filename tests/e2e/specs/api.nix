# Tests the calls of a test script that need neither systemd, a screen nor a second machine.
# contract.rs runs it on a guest and on a container. A job is a background program on the machine.
{ pkgs, lib, ... }:
let
  folder = pkgs.runCommand "folder" { } "mkdir -p $out/sub; echo one >$out/sub/a; install /dev/null $out/run; ln -s sub/a $out/link";
  xml = pkgs.writeText "unit.xml" ''
    <testsuite><testcase classname="c" name="good &lt;b&gt;" time="1.5"/><testcase name="later"><skipped/></testcase></testsuite>
  '';
in
{
  nodes.machine = { config, ... }: {
    systemd.enable = false;
    environment.systemPackages = with pkgs; [ fping nftables socat ];
    virtualisation.forwardPorts = [ { host.port = 8123; guest.port = 7; } ];
    virtualisation.emptyDiskImages = lib.optionals (config.virtualisation.backend == "qemu") [ 16 32 ];
    jobs.echo = { exec = "exec socat -t9 TCP-LISTEN:7,fork,reuseaddr EXEC:cat"; restart = "on-failure"; };
    jobs.local.exec = "exec socat UNIX-LISTEN:/run/local,fork EXEC:cat";
    jobs.polite.exec = "trap 'echo bye > /root/farewell; exit' TERM; sleep infinity & wait";
  };
  testScript = { nodes, ... }: ''
    import hashlib, json, random, resource, socket, threading, time
    from datetime import datetime

    def refused(call, *args, **options):
        with t.assertRaises(Exception) as caught:
            call(*args, **options)
        return str(caught.exception)

    assert not machine.booted

    with subtest("jobs"):
        machine.wait_for_open_unix_socket("/run/local")
        machine.wait_for_open_port(7)
        machine.stop_job("echo")
        machine.wait_for_closed_port(7)
        t.assertIn("was stopped", refused(machine.wait_for_job, "echo"))
        machine.start_job("echo")
        machine.kill_job("echo", "KILL")
        machine.wait_for_job("echo")
        machine.kill_job("local", 9)
        t.assertIn("status 137", refused(machine.wait_for_job, "local"))
        t.assertIn("only echo, local, polite", refused(machine.wait_for_job, "nosuch"))
        t.assertIn("needs systemd", refused(machine.wait_for_unit, "multi-user.target"))
        t.assertIn("needs systemd", refused(machine.systemctl, "status"))

    with subtest("a forwarded port"):
        machine.wait_for_open_port(7)
        data = random.Random(1).randbytes(300_000)
        client = socket.create_connection(("127.0.0.1", 8123))
        threading.Thread(target=lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR))).start()
        assert client.makefile("rb").read() == data

        # Run out of descriptors. The pending accept(2) has already reserved one, so `early` gets
        # through and the next accept fails. Forwarding must still work for `late`.
        limits, early, late = resource.getrlimit(resource.RLIMIT_NOFILE), socket.socket(), socket.socket()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
        early.connect(("127.0.0.1", 8123))
        early.sendall(b"?")
        assert early.recv(1) == b"?"
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        late.settimeout(120)
        late.connect(("127.0.0.1", 8123))
        late.sendall(b"!")
        assert late.recv(1) == b"!"
        early.close()
        late.close()

    with subtest("files"):
        machine.copy_from_host("${folder}", "/tmp/new/it's here")
        machine.copy_from_host("${folder}/sub/a", "/tmp/new")
        t.assertEqual(machine.succeed("cd /tmp/new; cat a it*/link; stat -c '%a %U' it*/run"), "one\none\n755 root\n")
        t.assertIn("Read-only", refused(machine.copy_from_host, "${xml}", "/nix/store/x"))
        machine.succeed("cd /tmp/new; ln -s /etc/passwd away; mkfifo pipe; head -c 3M /dev/urandom > big; echo mine > index.html")
        machine.copy_from_machine("/tmp/new", "copies")
        machine.copy_from_vm("/tmp/new/index.html")
        saved = driver.out_dir / "copies/new"
        t.assertEqual(sorted(os.listdir(saved)), ["a", "big", "index.html", "it's here"])
        t.assertEqual(hashlib.md5((saved / "big").read_bytes()).hexdigest(), machine.succeed("md5sum /tmp/new/big").split()[0])
        assert machine.succeed("cat /tmp/new/big", binary=True) == (saved / "big").read_bytes()
        t.assertIn("No such file", refused(machine.copy_from_machine, "/nosuch"))
        t.assertRaisesRegex(MachineError, "cannot copy /tmp/new/pipe:\n.*no file", machine.copy_from_vm, "/tmp/new/pipe")
        machine.copy_from_vm("/proc/sys/kernel/hostname")
        t.assertEqual((driver.out_dir / "hostname").read_text(), "machine\n")
        t.assertEqual(machine.succeed("setpriv --reuid=nobody sh -c 'echo mine > /dev/stdout'"), "mine\n")
        os.symlink("/etc/passwd", driver.out_dir / "report.json")
        machine.wait_for_file("/tmp/new/*/run")
        t.assertEqual(machine.import_junit("${xml}"), 2)
        machine.succeed("echo '<testsuites><testsuite/></testsuites>' > /tmp/empty.xml")
        t.assertIn("has no tests", refused(machine.import_junit, "/tmp/empty.xml"))
        t.assertIn("not a JUnit", refused(machine.import_junit, "/etc/passwd"))

    with subtest("calls from several threads run side by side"):
        waiter = threading.Thread(target=machine.wait_for_file, args=["/tmp/go"])
        waiter.start()
        machine.succeed("touch /tmp/go")
        waiter.join()

    with subtest("conditions"):
        tries = []
        retry(lambda last: tries.append(last) or len(tries) == 3)
        t.assertIn("timed out", refused(retry, lambda last: tries.append(last), timeout=0))
        t.assertEqual(tries, [False] * 4 + [True])

        @polling_condition(seconds_interval=0.2)
        def unspoilt():
            "nothing is spoilt"
            machine.fail("test -e /tmp/spoilt")

        unspoilt.wait()
        with unspoilt:
            t.assertIn("nothing is spoilt", refused(machine.succeed, "touch /tmp/spoilt; sleep 500"))

    with subtest("the console"):
        machine.execute("exec < /dev/ttyS0; stty -echo; read line; echo \"heard $line\" > /dev/console", check_output=False)
        machine.wait_until_succeeds("stty -F /dev/ttyS0 | grep -qw -- -echo")
        retry(lambda _: machine.send_console("hello\n") or "heard hello" in machine.get_console_log())
        machine.wait_for_console_text("^heard h.llo$")
        t.assertIn("did not appear", refused(machine.wait_for_console_text, "heard", timeout=0.1))

    with subtest("a frozen machine"):
        machine.pause()
        t.assertIn("paused", refused(machine.fail, "true", timeout=0.2))
        t.assertIn("paused", refused(machine.succeed, "true"))
        machine.resume()

    with subtest("power"):
        machine.succeed("echo written > /root/file; touch /run/old")
        machine.shutdown()
        assert not machine.is_up()
        machine.start(allow_reboot=True)
        t.assertEqual(machine.succeed("cat /root/file /root/farewell"), "written\nbye\n")
        machine.fail("test -e /run/old")
        machine.succeed("touch /run/old")
        # This calls reboot(2) directly. The command 0x1234567 restarts, and 0x4321fedc powers off.
        reboot = "perl -e 'syscall 169, 0xfee1dead, 0x28121969, %s, 0'; sleep 99"
        machine.execute(reboot % "0x1234567", check_return=False)
        machine.fail("test -e /run/old")
        machine.succeed("echo synced | dd of=/root/file conv=fsync")
        machine.crash()
        t.assertEqual(machine.succeed("cat /root/file"), "synced\n")
  '' + lib.optionalString (nodes.machine.virtualisation.backend == "qemu") ''
    with subtest("a guest's hardware"):
        t.assertIn("running", machine.send_monitor_command("info status"))
        machine.pause()
        machine.wait_for_qmp_event(lambda event: event["event"] == "STOP")
        machine.resume()
        machine.send_monitor_command("stop")
        machine.send_monitor_command("cont")
        machine.set_clock(datetime(2031, 2, 3))
        t.assertEqual(machine.succeed("date +%F"), "2031-02-03\n")
        machine.succeed("echo synced | dd of=/dev/vdc conv=fsync")
        machine.reboot()
        t.assertEqual(machine.succeed("head -n1 /dev/vdc; cat /sys/block/vd[bc]/size"), "synced\n32768\n65536\n")
  '' + ''
    machine.execute(reboot % "0x4321fedc", check_return=False)
    machine.wait_for_shutdown()
  '';
}
