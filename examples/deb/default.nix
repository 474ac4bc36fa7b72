# Tests the life cycle of your own Debian package. `testScript` installs the package, and three
# cases then upgrade it, reinstall it and purge it. Each case starts from its own copy of the
# machine as `testScript` left it.
{ pkgs, ... }:
let
  # Builds one version of the package. If you already have .deb files, you do not need this function:
  # list files such as ./ticker_1.0_all.deb in `apt.available` instead.
  release = version: pkgs.mkDerivation {
    name = "ticker-${version}";
    src = ./ticker;
    nativeBuildInputs = [ pkgs.build-essential pkgs.debhelper ];
    buildPhase = ''
      sed -i 's/1\.0/${version}/' debian/changelog ticker
      dpkg-buildpackage --build=binary --no-sign
    '';
    installPhase = "install -D -t $out ../*.deb";
  };
  remove = ''
    machine.succeed("apt-get remove -y ticker")
    machine.fail("test -e /usr/bin/ticker", "pgrep -x ticker")
  '';
in
{
  name = "deb";

  nodes.machine.apt.available = map (version: pkgs.localDeb (release version)) [ "1.0" "1.1" ];

  testScript = ''
    machine.succeed("apt-get install -y ticker=1.0")
    machine.wait_for_unit("ticker")
    machine.wait_for_console_text("tick from 1.0", timeout=300)
    machine.succeed("echo WORD=tock > /etc/default/ticker")
  '';

  cases.upgrade = ''
    machine.succeed("apt-get upgrade -y")
    # The upgrade has to restart the service, and to keep the edited /etc/default/ticker.
    machine.wait_for_console_text("tock from 1.1", timeout=300)
  '';
  cases.reinstall = [
    remove
    ''
      machine.succeed("apt-get install -y ticker=1.0")
      machine.wait_for_console_text("tock from 1.0", timeout=300)
    ''
  ];
  cases.purge = [
    remove
    ''
      machine.succeed("apt-get purge -y ticker")
      machine.fail("find /etc /usr /var/lib/dpkg /var/lib/systemd -name 'ticker*' | grep .")
    ''
  ];
}
