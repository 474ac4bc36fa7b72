# Tests the settings that a systemd machine gets only after its early boot: jobs (background programs),
# users, files in /etc, network settings and units. Editing them must take effect even if the machine is
# restored from a snapshot of that early boot.
#
# snapshots.rs fills in the placeholders and runs this test three times. It changes `word`, and with it all
# the settings, for the second run. It sets `isLastRun` for the third, when the timer below is overdue.
{ pkgs, lib, ... }:
let
  word = "@WORD@";
  isLastRun = false;
  program = pkgs.writeShellScriptBin "program" "echo ${word} > /tmp/program; exec sleep infinity";
in
{
  nodes.machine = {
    jobs.program = { exec = [ "${program}/bin/program" ]; user = word; };
    users.users.${word}.isSystemUser = true;
    environment.etc.word.text = word;
    networking.interfaces.eth1.mtu = 1300 + builtins.stringLength word;
    systemd.services."early-${word}" = {
      wantedBy = [ "sysinit.target" ];
      before = [ "sysinit.target" ];
      unitConfig.DefaultDependencies = false;
      serviceConfig.Type = "oneshot";
      script = "test ! -e /tmp/program; cp /etc/word /run/early";
    };
    # A calendar timer that is due soon after the boot has ended.
    systemd.services.arm = {
      wantedBy = [ "multi-user.target" ];
      after = [ "program.service" "systemd-user-sessions.service" ];
      serviceConfig.Type = "oneshot";
      script = ''
        cd /run/systemd/system
        printf '[Service]\nExecStart=touch /run/fired\n' > soon.service
        date -d '+@TIMER_SECONDS@ seconds' +%s > /run/due
        date -d "@$(cat /run/due)" +'[Timer]%nAccuracySec=1ms%nOnCalendar=%F %T' > soon.timer
        systemctl start soon.timer
      '';
    };
  };
  testScript = ''
    import time
    machine.wait_for_unit("multi-user.target")
    # The only output is the number of seconds until the timer is due.
    print(int(machine.succeed("cat /run/due")) - int(machine.succeed("date +%s")))
    before, guest_time, after = time.time(), float(machine.succeed("date +%s")), time.time()
    assert before - 10 < guest_time < after + 10
    machine.wait_until_succeeds("test -s /tmp/program")
    assert machine.succeed("cat /run/early /tmp/program; stat -c %U /tmp/program") == "${word}${word}\n${word}\n"
    machine.succeed("grep -x ${toString (1300 + builtins.stringLength word)} /sys/class/net/eth1/mtu")
    machine.succeed("systemctl is-system-running; systemctl is-active soon.timer")
    ${lib.optionalString isLastRun "machine.succeed('test ! -e /run/fired')"}
  '';
  # systemd and its journal must also work after a snapshot of the running test has been restored.
  cases = lib.optionalAttrs isLastRun {
    one = ''machine.succeed("systemctl stop program; ! systemctl is-active program")'';
    two = ''machine.succeed("systemctl is-active program; logger forked"); machine.wait_for_console_text("forked")'';
  };
}
