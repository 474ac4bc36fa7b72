# Tests packages from another APT repository and from local files, and packages that the script installs
# with apt. packages.sh has made the directory `repository`, its public key `key.asc`, and `mine-*.deb`.
{ pkgs, ... }:
{
  repositories = [ "deb [signed-by=${./key.asc}] @URL@ ./" ];
  nodes.machine = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.vendor-tool (pkgs.localDeb ./mine-1.deb) ];
    apt.available = [ pkgs.fping ./mine-2.deb ./mine-3.deb ];
    debconf.selections = "mine mine/colour string green";
  };
  testScript = ''
    t.assertEqual(machine.succeed("vendor-tool; mine; cat /etc/mine"), "Hello, world!\n1\ngreen\n")
    machine.fail("command -v fping")
    machine.succeed("apt-get install -y fping mine=2")
    t.assertEqual(machine.succeed("mine; fping localhost"), "2\nlocalhost is alive\n")
    machine.succeed("apt-get update; apt-get upgrade -y")
    t.assertEqual(machine.succeed("mine"), "3\n")
  '';
}
