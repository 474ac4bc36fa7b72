# All that a systemd machine gets after its early boot. The test changes `word`.
{ pkgs, ... }:
let
  word = "@WORD@";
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
        date -d '+20 seconds' +'[Timer]%nAccuracySec=1ms%nOnCalendar=%F %T' > soon.timer
        systemctl start soon.timer
      '';
    };
  };
  testScript = ''
    import time
    machine.wait_for_unit("multi-user.target")
    assert abs(float(machine.succeed("date +%s")) - time.time()) < 10
    machine.wait_until_succeeds("test -s /tmp/program")
    assert machine.succeed("cat /run/early /tmp/program; stat -c %U /tmp/program") == "${word}${word}\n${word}\n"
    machine.succeed("grep -x ${toString (1300 + builtins.stringLength word)} /sys/class/net/eth1/mtu")
    machine.succeed("systemctl is-system-running; systemctl is-active soon.timer; test ! -e /run/fired")
  '';
  cases.one = ''machine.succeed("systemctl stop program; ! systemctl is-active program")'';
  cases.two = ''machine.succeed("systemctl is-active program; logger forked"); machine.wait_for_console_text("forked")'';
}
