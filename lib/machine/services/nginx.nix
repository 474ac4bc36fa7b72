# Debian's nginx.
{ config, lib, options, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ../common.nix) derived flag lines list needsSystemd option optional record required set setting text;
  cfg = config.services.nginx;

  location = record {
    root = optional types.path "`root`";
    alias = optional types.path "`alias`";
    index = optional types.str "`index`";
    tryFiles = optional types.str "`try_files`";
    return = optional (types.either types.str types.int) "`return`";
    proxyPass = optional types.str "`proxy_pass`";
    proxyWebsockets = flag false "Whether the proxy passes WebSockets on.";
    priority = option types.int 1000 "Locations are written from the lowest on.";
    extraConfig = lines "Further lines.";
  };
  host = { name, ... }: {
    options = {
      serverName = derived "NAME" (option types.str name "`server_name`");
      serverAliases = list types.str "Its other names.";
      default = flag false "Whether it answers for unknown names.";
      listen = list (record {
        addr = required types.str "The address.";
        port = optional types.port "By default, 80 or 443.";
        ssl = flag false "Whether with TLS.";
      }) "By default, every address.";
      addSSL = flag false "Whether it serves HTTPS too.";
      onlySSL = flag false "Whether it serves HTTPS alone.";
      forceSSL = flag false "Whether HTTP is redirected to HTTPS.";
      sslCertificate = optional types.path "`ssl_certificate`";
      sslCertificateKey = optional types.path "`ssl_certificate_key`";
      root = optional types.path "`root`";
      locations = set location "By what they match.";
      extraConfig = lines "Further lines.";
    };
  };
  upstream = record {
    servers = set (types.attrsOf setting) "By their address, each with its parameters, such as `backup = true`.";
    extraConfig = lines "Further lines.";
  };

  block = head: lines: "${head} {\n${lib.concatLines (lib.flatten lines)}}";
  directives = all: lib.mapAttrsToList (name: value: lib.optional (value != null) "${name} ${text "on" "off" value};") all;

  locationText = it: block "location ${it.match}" [
    (directives { inherit (it) root alias index return; try_files = it.tryFiles; proxy_pass = it.proxyPass; })
    (lib.optional (it.proxyPass != null && cfg.recommendedProxySettings) "include proxy_params;")
    (lib.optional it.proxyWebsockets "proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection;")
    it.extraConfig
  ];

  hostText =
    _: it:
    let
      everywhere = ssl: map (addr: { inherit addr ssl; port = null; }) [ "0.0.0.0" "[::]" ];
      usual = lib.optionals (!it.onlySSL) (everywhere false) ++ lib.optionals (it.addSSL || it.onlySSL || it.forceSSL) (everywhere true);
      port = at: if at.port != null then at.port else if at.ssl then 443 else 80;
      listen = at: "listen ${at.addr}${lib.optionalString (!lib.hasPrefix "unix:" at.addr) ":${toString (port at)}"}${lib.optionalString at.ssl " ssl"}${lib.optionalString it.default " default_server"};";
      locations = lib.mapAttrsToList (match: location: location // { inherit match; }) it.locations;
    in
    block "server" [
      (map listen (if it.listen == [ ] then usual else it.listen))
      (directives {
        inherit (it) root;
        server_name = toString ([ it.serverName ] ++ it.serverAliases);
        ssl_certificate = it.sslCertificate;
        ssl_certificate_key = it.sslCertificateKey;
      })
      (lib.optional it.forceSSL "if ($scheme = http) { return 301 https://$host$request_uri; }")
      it.extraConfig
      (map locationText (lib.sort (a: b: a.priority < b.priority) locations))
    ];

  parameter = name: value: if lib.isBool value then lib.optionalString value name else "${name}=${toString value}";
  upstreamText = name: it: block "upstream ${name}" [
    (lib.mapAttrsToList (address: all: "server ${address} ${toString (lib.mapAttrsToList parameter all)};") it.servers)
    it.extraConfig
  ];
in
{
  options.services.nginx = {
    enable = flag false "Whether to run it. Without a virtual host, it serves Debian's default site.";
    virtualHosts = set (types.submodule host) "The `server` blocks.";
    upstreams = set upstream "The `upstream` blocks.";
    recommendedProxySettings = flag false "Whether a proxy passes on the host, the client and the scheme.";
    statusPage = flag false "Whether `http://localhost/nginx_status` shows its counters, to this machine alone.";
    clientMaxBodySize = option types.str "10m" "`client_max_body_size`";
    commonHttpConfig = lines "Lines for the `http` block, before the virtual hosts.";
    appendHttpConfig = lines "Lines after them.";
    httpConfig = lines "The same.";
    appendConfig = lines "Lines outside the `http` block.";
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.nginx" options.services.nginx.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.nginx ];
      services.nginx.virtualHosts.localhost = lib.mkIf cfg.statusPage { locations."/nginx_status".extraConfig = "stub_status; allow 127.0.0.1; allow ::1; deny all;"; };
      environment.etc = {
        "nginx/modules-enabled/zz-store.conf".text = "${cfg.appendConfig}\n";
        "nginx/conf.d/store.conf".text = lib.concatLines (
          [ "client_max_body_size ${cfg.clientMaxBodySize};" cfg.commonHttpConfig ]
          ++ lib.mapAttrsToList upstreamText cfg.upstreams
          ++ lib.mapAttrsToList hostText cfg.virtualHosts
          ++ [ cfg.httpConfig cfg.appendHttpConfig ]
        );
        "nginx/sites-enabled/default" = lib.mkIf (cfg.virtualHosts != { } || cfg.httpConfig != "") { text = ""; };
      };
    })
  ];
}
