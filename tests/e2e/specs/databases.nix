# Tests the options that set up PostgreSQL, MariaDB and NFS.
{ pkgs, ... }:
{
  nodes.server = {
    users.users.ada.isNormalUser = true;
    services.postgresql = {
      enable = true;
      settings = { port = 5433; application_name = "it's"; };
      initialScript = pkgs.writeText "first.sql" "CREATE TABLE first AS SELECT 1 AS one;";
      ensureDatabases = [ "ada" ];
      ensureUsers = [ { name = "ada"; ensureDBOwnership = true; ensureClauses.createdb = true; } ];
    };
    services.mysql = {
      enable = true;
      initialDatabases = [ { name = "shop"; schema = pkgs.writeText "shop.sql" "CREATE TABLE goods AS SELECT 2 AS two;"; } ];
      ensureUsers = [ { name = "ada"; ensurePermissions."shop.*" = "SELECT"; } ];
    };
  };
  nodes.files = {
    services.nfs.server = { enable = true; exports = "/srv/data *(rw,no_root_squash,no_subtree_check,fsid=0)"; };
    services.nfs.settings.nfsd.grace-time = 10;
  };
  nodes.client.virtualisation.fileSystems."/data" = { device = "files:/"; fsType = "nfs"; options = [ "vers=4" ]; };
  testScript = ''
    files.start()
    server.start()
    server.wait_for_unit("postgresql")
    t.assertEqual(server.succeed("sudo -u postgres psql -Atc 'SELECT * FROM first'"), "1\n")
    t.assertEqual(server.succeed("sudo -u ada psql -Atqc 'CREATE TABLE own (); SHOW port'"), "5433\n")
    server.wait_for_unit("mysql")
    t.assertEqual(server.succeed("sudo -u ada mariadb -Ne 'SELECT * FROM shop.goods'"), "2\n")
    server.fail("sudo -u ada mariadb -e 'DROP TABLE shop.goods'")
    server.crash()

    files.wait_for_unit("nfs-server")
    client.wait_for_unit("data.mount")
    client.succeed("echo shared > /data/file; sync")
    t.assertEqual(files.succeed("cat /srv/data/file"), "shared\n")
  '';
}
