# Tests the issue tracker Trac, spread over three servers: Apache runs the application, PostgreSQL
# holds its data, and an NFS server holds its files.
{ pkgs, ... }:
{
  name = "trac";

  nodes.storage.services.nfs = {
    server = { enable = true; exports = "/srv/trac webserver(rw,no_root_squash,no_subtree_check,fsid=0)"; };
  };

  nodes.database.services.postgresql = {
    enable = true;
    enableTCPIP = true;
    authentication = "host trac trac samenet scram-sha-256";
    ensureDatabases = [ "trac" ];
    ensureUsers = [ { name = "trac"; ensureDBOwnership = true; ensureClauses.password = "secret"; } ];
  };

  nodes.webserver = {
    virtualisation.fileSystems."/srv/trac" = { device = "storage:/"; fsType = "nfs4"; };
    environment.systemPackages = with pkgs; [ libapache2-mod-wsgi-py3 python3-psycopg2 trac ];
    environment.etc."trac.wsgi".text = "from trac.web.main import dispatch_request as application";
    services.httpd = {
      enable = true;
      virtualHosts.webserver.extraConfig = ''
        SetEnv trac.env_path /srv/trac/project
        WSGIDaemonProcess trac
        WSGIScriptAlias / /etc/trac.wsgi process-group=trac application-group=%{GLOBAL}
        <Location />
          Require all granted
        </Location>
      '';
    };
  };

  nodes.client.environment.systemPackages = [ pkgs.curl ];

  testScript = ''
    import re

    start_all()
    database.wait_for_unit("postgresql")
    webserver.wait_for_unit("srv-trac.mount")
    webserver.succeed(
        "trac-admin /srv/trac/project initenv Orchard postgres://trac:secret@database/trac",
        "trac-admin /srv/trac/project permission add anonymous TICKET_CREATE TICKET_APPEND",
        "chown -R www-data: /srv/trac/project",
    )
    webserver.wait_for_unit("httpd")

    def browse(path, *fields):
        form = " ".join(f"-F '{field}'" for field in fields)
        return client.succeed(f"curl -sSfL -b cookies -c cookies {form} http://webserver/{path}")

    token = re.search('name="__FORM_TOKEN" value="(.*?)"', browse("newticket"))[1]

    with subtest("a new ticket goes to the database"):
        page = browse("newticket", f"__FORM_TOKEN={token}", "field_summary=No apples", "submit=1")
        t.assertRegex(page, r"#1 \(No apples\)\s+– Orchard")
        t.assertEqual(database.succeed("sudo -u postgres psql trac -Atc 'SELECT summary FROM ticket'"), "No apples\n")

    with subtest("its attachment goes to the storage"):
        client.succeed("echo Only pears > harvest.txt")
        browse("attachment/ticket/1/", f"__FORM_TOKEN={token}", "action=new", "attachment=@harvest.txt")
        t.assertEqual(storage.succeed("cat /srv/trac/project/files/attachments/ticket/*/*/*"), "Only pears\n")
  '';
}
