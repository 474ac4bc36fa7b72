# Tests a Subversion repository behind Apache. Anyone may read it, and only one user may commit.
{ pkgs, ... }:
{
  name = "subversion";

  defaults.environment.systemPackages = [ pkgs.subversion ];
  nodes.client = { };
  nodes.server = {
    environment.systemPackages = [ pkgs.libapache2-mod-svn ];
    services.httpd = {
      enable = true;
      virtualHosts.server.locations."/svn".extraConfig = ''
        DAV svn
        SVNPath /srv/svn
        AuthType Basic
        AuthName Subversion
        AuthUserFile /srv/passwords
        <LimitExcept GET PROPFIND OPTIONS REPORT>
          Require valid-user
        </LimitExcept>
      '';
    };
  };

  testScript = ''
    start_all()
    server.succeed(
        "svnadmin create /srv/svn && chown -R www-data: /srv/svn",
        "htpasswd -bc /srv/passwords ada secret",
    )
    server.wait_for_unit("httpd")
    client.succeed("svn checkout http://server/svn first", "echo Hello > first/README && svn add first/README")
    commit = "svn commit first -m 'Say hello' --non-interactive --username ada"

    with subtest("a wrong password cannot commit"):
        t.assertIn("Authentication failed", client.fail(f"{commit} --password guess 2>&1"))

    with subtest("a commit reaches the repository"):
        t.assertIn("Committed revision 1", client.succeed(f"{commit} --password secret"))
        t.assertEqual(server.succeed("svnlook author /srv/svn"), "ada\n")

    with subtest("a new checkout has it"):
        client.succeed("svn checkout http://server/svn second")
        t.assertEqual(client.succeed("cat second/README"), "Hello\n")
  '';
}
