# Tests Apache as a load balancer for two back ends. The script cuts one back end off from the
# network, checks that no request fails, and then reconnects it.
{ pkgs, ... }:
let
  backend = { name, ... }: {
    services.httpd.enable = true;
    services.httpd.virtualHosts.${name}.documentRoot = pkgs.writeTextDir "index.html" name;
  };
in
{
  name = "proxy";

  nodes.backend1 = backend;
  nodes.backend2 = backend;
  nodes.client.environment.systemPackages = [ pkgs.curl ];
  nodes.proxy.services.httpd = {
    enable = true;
    extraModules = [ "proxy_balancer" "lbmethod_byrequests" ];
    virtualHosts.proxy = {
      locations."/".proxyPass = "balancer://pool/";
      extraConfig = ''
        <Proxy balancer://pool>
          BalancerMember http://backend1 connectiontimeout=2 retry=1 disablereuse=on
          BalancerMember http://backend2 connectiontimeout=2 retry=1 disablereuse=on
        </Proxy>
      '';
    };
  };

  testScript = ''
    def who_answers():
        """Makes four requests, which all have to succeed, and returns who answered them."""
        return {client.succeed("curl -sSf http://proxy/") for _ in range(4)}

    start_all()
    for server in backend1, backend2, proxy:
        server.wait_for_unit("httpd")

    with subtest("both back ends get requests"):
        t.assertEqual(who_answers(), {"backend1", "backend2"})

    with subtest("no request fails while one is cut off"):
        net.partition([backend1], [proxy])
        t.assertEqual(who_answers(), {"backend2"})

    with subtest("it is used again once it is back"):
        net.heal()
        retry(lambda _: who_answers() == {"backend1", "backend2"}, timeout=300)
  '';
}
