# Checks the order in which jobs start. The two machines have the same jobs, one with systemd and one without, and
# each waits for the other.
let
  node = hasSystemd: other: {
    systemd.enable = hasSystemd;
    jobs.database.exec = ''
      sleep 1
      exec perl -MIO::Socket::INET -e '$s = IO::Socket::INET->new(LocalPort => 5432, Listen => 9); 1 while $s->accept'
    '';
    jobs.migrate = {
      exec = "true < /dev/tcp/${other}/5432 && sleep 0.5 && echo migrated >> /srv/schema";
      oneshot = true;
      after = [ "${other}:5432" ];
    };
    jobs.api = {
      exec = "cat schema && sleep 0.5 && touch serving && exec sleep inf";
      directory = "/srv";
      ready = "test -e serving";
      after = [ "migrate" ];
    };
    jobs.client = {
      exec = "echo calling";
      oneshot = true;
      after = [ "${other}:api" ];
    };
    jobs.backup = {
      exec = "echo run >> /srv/backups; if [ -e /srv/full ]; then echo no space; exit 7; fi";
      oneshot = true;
      autostart = false;
    };
    jobs.manual = {
      exec = "touch /srv/manual; exec sleep inf";
      ready = "test -e /srv/manual";
      autostart = false;
    };
  };
in
{
  nodes.plain = node false "full";
  nodes.full = node true "plain";

  testScript = ''
    # This starts `full` too, because a job of `plain` waits for it.
    plain.wait_for_job("api")
    for machine in (plain, full):
        machine.wait_for_job("api")
        machine.succeed("test -e /srv/serving")
        machine.wait_for_job("client")
        assert machine.succeed("cat /srv/schema") == "migrated\n"

        machine.fail("test -e /srv/backups || test -e /srv/manual")
        machine.start_job("manual")
        machine.wait_for_job("manual")
        machine.succeed("test -e /srv/manual")

        assert machine.start_job("backup") == (0, "")
        machine.succeed("touch /srv/full")
        status, output = machine.start_job("backup")
        assert status == 7 and "no space" in output, (status, output)
        assert machine.succeed("cat /srv/backups") == "run\nrun\n"
  '';
}
