# Checks that a container image runs as it does in Docker, beside a Debian machine. The test that runs this spec
# supplies ./images.nix and ./config.
{ pkgs, ... }:
let
  images = import ./images.nix { inherit pkgs; };
  inherit (images) busybox layer layout;

  program = ''
    trap 'echo stopped by USR1; exit' USR1
    echo "$* $COLOUR $SIZE $(id -u):$(id -G) $PWD $HOME" > /data/started
    setsid sleep 1234 &
    sleep 0.5; touch /data/healthy
    while :; do sleep 0.1; done
  '';
  withShell = layout "shell" [ images.base (layer "data" "mkdir -m 777 data; echo image > data/seed") ] {
    Entrypoint = [ "sh" "-c" program "program" "first" ];
    Cmd = [ "default" ];
    Env = [ "COLOUR=red" "SIZE=small" ];
    User = "postgres";
    WorkingDir = "/made/by/docker";
    Volumes."/data" = { };
    StopSignal = "SIGUSR1";
    Healthcheck.Test = [ "CMD-SHELL" "test -e /data/healthy" ];
  };
  # This image has one file. BusyBox acts as the program whose name it is given.
  withoutShell = layout "scratch" [ (layer "httpd" "cp ${busybox} httpd") ] {
    Entrypoint = [ "/httpd" "-f" "-h" "/site" ];
    User = "1234:5678";
  };
in
{
  nodes.stock.image = withShell;
  nodes.custom.image = {
    from = withShell;
    command = [ "other" ];
    user = "0:77";
    directory = "/data";
    environment.COLOUR = "blue";
  };
  nodes.web.image = {
    from = withoutShell;
    volumes."/site" = ./config;
  };
  nodes.debian = {
    systemd.enable = false;
    jobs.fetch = {
      exec = "exec 3<> /dev/tcp/web/80; printf 'GET /name HTTP/1.0\\r\\n\\r\\n' >&3; tail -n 1 <&3 > /srv/page";
      oneshot = true;
      after = [ "web:80" "stock:main" ];
    };
  };

  testScript = ''
    start_all()
    debian.wait_for_job("fetch")
    assert debian.succeed("cat /srv/page") == "mounted\n"
    stock.succeed("test -e /data/healthy")
    assert stock.succeed("cat /data/started") == "first default red small 999:999 44 /made/by/docker /var/lib/postgresql\n"
    assert stock.succeed("echo $COLOUR $PWD; cat /data/seed") == "red /made/by/docker\nimage\n"
    custom.wait_for_job("main")
    assert custom.succeed("cat started") == "first other blue small 0:77 /data /root\n"
    custom.wait_until_succeeds("pidof sleep")
    custom.stop_job("main")
    custom.fail("pidof sleep")
    assert stock.succeed("stat -c %u . /etc/resolv.conf") == "0\n0\n"

    with subtest("an image needs no shell"):
        web.fail("test -e /bin/sh || test -e /lib")
        assert web.succeed("stat -c %u:%g /proc/$(pidof httpd)") == "1234:5678\n"
        web.copy_from_host("${./config}", "/copied")
        web.copy_from_vm("/copied")
        assert (driver.out_dir / "copied/name").read_text() == "mounted\n"

    with subtest("a volume outlasts a power cut, and the entrypoint starts again"):
        stock.succeed("echo kept > /data/seed; rm /data/healthy; sync")
        stock.crash()
        stock.wait_for_job("main")
        assert stock.succeed("test -e /data/healthy; cat /data/seed") == "kept\n"

    with subtest("faults apply to images"):
        net.partition([stock], [web])
        stock.fail("timeout 1 wget -qO- http://web/name")
        net.heal()
        assert stock.wait_until_succeeds("wget -qO- http://web/name") == "mounted\n"
  '';
}
