# Measures the coverage of Debian's nginx and memcached, which are rebuilt from source for that.
# On `front`, nginx is a proxy and a client of memcached. On `back`, nginx is a web server next to
# memcached. One report covers the code that ran on either machine.
# Run it with `store vm examples/coverage`, and open result/coverage/index.html.
{ pkgs, ... }:
let
  getFile = ''client.succeed("curl -sf http://front/Apache-2.0 | grep 'Apache License'")'';
in
{
  name = "cached-web";
  # This has the same effect as the flag `--coverage nginx,memcached`.
  variants.coverage = [ "nginx" "memcached" ];

  nodes.client = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.curl ];
  };
  nodes.front.services.nginx = {
    enable = true;
    virtualHosts.front.locations = {
      "/".proxyPass = "http://back";
      "/cache/".extraConfig = "set $memcached_key $uri; memcached_pass back:11211;";
    };
  };
  nodes.back = {
    services.nginx.enable = true;
    services.nginx.virtualHosts.back.root = "/usr/share/common-licenses";
    # Debian's unit runs memcached as another user, with a private /tmp. Its coverage is still counted.
    environment.systemPackages = [ pkgs.memcached ];
    environment.etc."memcached.conf".text = "-u memcache\n-m 16";
  };

  testScript = ''
    start_all()
    front.wait_for_unit("nginx")
    back.wait_for_unit("nginx")
    back.wait_for_open_port(11211)
  '';

  cases.file = getFile;
  cases.missing = ''client.fail("curl -sf http://front/nothing")'';
  cases.cached = [
    ''back.succeed(r"printf 'set /cache/x 0 0 5\r\nhello\r\n' > /dev/tcp/localhost/11211")''
    ''t.assertEqual(client.wait_until_succeeds("curl -sf http://front/cache/x"), "hello")''
  ];
  cases.shutdown = [
    getFile
    ''back.shutdown(); client.fail("curl -sf -m 2 http://front/Apache-2.0")''
  ];
}
