# `services.nginx`, which configures Debian's nginx with the options that NixOS has for it.
{
  config,
  lib,
  options,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../../modules/option-helpers.nix)
    attrsOption
    boolOption
    formatSetting
    linesOption
    listOption
    needsSystemd
    nullableOption
    option
    requiredOption
    setting
    submoduleOf
    withDefaultText
    ;
  cfg = config.services.nginx;

  locationType = submoduleOf {
    root = nullableOption types.path "The directory to which the whole request path is appended, for nginx's `root` directive.";
    alias = nullableOption types.path "The directory that replaces the location in the request path, for nginx's `alias` directive.";
    index = nullableOption types.str "The files to serve for a directory, for nginx's `index` directive.";
    tryFiles = nullableOption types.str "The files to try in turn, for nginx's `try_files` directive.";
    return = nullableOption (types.either types.str types.int) "A fixed response, for nginx's `return` directive.";
    proxyPass = nullableOption types.str "The URL to which requests are proxied, for nginx's `proxy_pass` directive.";
    proxyWebsockets = boolOption false "Whether the proxy for this location supports WebSocket connections.";
    priority =
      option types.int 1000
        "The position of this location in the configuration. Locations with lower numbers come first.";
    extraConfig = linesOption "Additional lines for this `location` block.";
  };
  listenerType = submoduleOf {
    addr = requiredOption types.str "The address on which the virtual host listens.";
    port = nullableOption types.port "The port on which the virtual host listens. The default is 80, or 443 with `ssl`.";
    ssl = boolOption false "Whether the virtual host uses TLS on this port.";
  };
  hostModule = { name, ... }: {
    options = {
      # The option reference shows the default as NAME, the host's attribute name in `virtualHosts`.
      serverName = withDefaultText "NAME" (
        option types.str name "The name of the virtual host, for nginx's `server_name` directive."
      );
      serverAliases = listOption types.str "Other names of the virtual host.";
      default = boolOption false "Whether this virtual host answers the requests that match no virtual host's name.";
      listen = listOption listenerType "The addresses and ports on which the virtual host listens. By default, it listens on every address.";
      addSSL = boolOption false "Whether the virtual host serves HTTPS as well as HTTP.";
      onlySSL = boolOption false "Whether the virtual host serves only HTTPS.";
      forceSSL = boolOption false "Whether the virtual host serves HTTPS, and redirects HTTP requests to HTTPS.";
      sslCertificate = nullableOption types.path "The virtual host's TLS certificate, for nginx's `ssl_certificate` directive.";
      sslCertificateKey = nullableOption types.path "The virtual host's private TLS key, for nginx's `ssl_certificate_key` directive.";
      root = nullableOption types.path "The directory that the virtual host serves, for nginx's `root` directive.";
      locations = attrsOption locationType "The `location` blocks of the virtual host, by the URL pattern that they match.";
      extraConfig = linesOption "Additional lines for this `server` block.";
    };
  };
  upstreamType = submoduleOf {
    servers = attrsOption (types.attrsOf setting) "The servers of the upstream group, by address. Each has a set of parameters, such as `backup = true`.";
    extraConfig = linesOption "Additional lines for this `upstream` block.";
  };

  # The following functions return lines of nginx's configuration, as strings or nested lists of strings.
  block = header: lines: "${header} {\n${lib.concatLines (lib.flatten lines)}}";
  directives = lib.mapAttrsToList (
    name: value: lib.optional (value != null) "${name} ${formatSetting "on" "off" value};"
  );

  locationBlock =
    location:
    block "location ${location.pattern}" [
      (directives {
        inherit (location)
          root
          alias
          index
          return
          ;
        try_files = location.tryFiles;
        proxy_pass = location.proxyPass;
      })
      (lib.optional (location.proxyPass != null && cfg.recommendedProxySettings) "include proxy_params;")
      (lib.optional location.proxyWebsockets "proxy_http_version 1.1; proxy_set_header Upgrade $http_upgrade; proxy_set_header Connection $http_connection;")
      location.extraConfig
    ];

  listenDirective =
    host:
    {
      addr,
      port,
      ssl,
    }:
    let
      defaultPort = if ssl then 443 else 80;
      address =
        if lib.hasPrefix "unix:" addr then
          addr
        else
          "${addr}:${toString (if port != null then port else defaultPort)}";
    in
    "listen ${address}${lib.optionalString ssl " ssl"}${lib.optionalString host.default " default_server"};";

  serverBlock =
    host:
    let
      everyAddress =
        { ssl }:
        map
          (addr: {
            inherit addr ssl;
            port = null;
          })
          [
            "0.0.0.0"
            "[::]"
          ];
      defaultListeners =
        lib.optionals (!host.onlySSL) (everyAddress {
          ssl = false;
        })
        ++ lib.optionals (host.addSSL || host.onlySSL || host.forceSSL) (everyAddress {
          ssl = true;
        });
      locations = lib.mapAttrsToList (pattern: location: location // { inherit pattern; }) host.locations;
    in
    block "server" [
      (map (listenDirective host) (if host.listen == [ ] then defaultListeners else host.listen))
      (directives {
        inherit (host) root;
        server_name = toString ([ host.serverName ] ++ host.serverAliases);
        ssl_certificate = host.sslCertificate;
        ssl_certificate_key = host.sslCertificateKey;
      })
      (lib.optional host.forceSSL "if ($scheme = http) { return 301 https://$host$request_uri; }")
      host.extraConfig
      (map locationBlock (lib.sort (a: b: a.priority < b.priority) locations))
    ];

  serverParameter =
    name: value: if lib.isBool value then lib.optionalString value name else "${name}=${toString value}";
  upstreamBlock =
    name: upstream:
    block "upstream ${name}" [
      (lib.mapAttrsToList (
        address: parameters: "server ${address} ${toString (lib.mapAttrsToList serverParameter parameters)};"
      ) upstream.servers)
      upstream.extraConfig
    ];
in
{
  options.services.nginx = {
    enable = boolOption false "Whether to run nginx. If there is no virtual host, nginx serves Debian's default site.";
    virtualHosts = attrsOption (types.submodule hostModule) "The virtual hosts of nginx, by name. Each becomes a `server` block.";
    upstreams = attrsOption upstreamType "Groups of servers to which nginx can proxy requests, by name. Each becomes an `upstream` block.";
    recommendedProxySettings = boolOption false "Whether proxied requests get headers with the original host name, client address and scheme.";
    statusPage = boolOption false "Whether nginx shows its statistics at `http://localhost/nginx_status`. Only the machine itself can read that page.";
    clientMaxBodySize =
      option types.str "10m"
        "The size of the largest request body, for nginx's `client_max_body_size` directive.";
    commonHttpConfig = linesOption "Lines for nginx's `http` block that go before the virtual hosts.";
    appendHttpConfig = linesOption "Lines for nginx's `http` block that go after the virtual hosts.";
    httpConfig = linesOption "Lines for nginx's `http` block that go after the virtual hosts. Setting this option also turns off Debian's default site.";
    appendConfig = linesOption "Lines for nginx's configuration that go outside the `http` block.";
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.nginx" options.services.nginx.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.nginx ];
      services.nginx.virtualHosts.localhost = lib.mkIf cfg.statusPage {
        locations."/nginx_status".extraConfig = "stub_status; allow 127.0.0.1; allow ::1; deny all;";
      };
      environment.etc = {
        # Debian's nginx.conf includes modules-enabled/ outside the `http` block, and conf.d/ inside it.
        "nginx/modules-enabled/zz-store.conf".text = "${cfg.appendConfig}\n";
        "nginx/conf.d/store.conf".text = lib.concatLines (
          [
            "client_max_body_size ${cfg.clientMaxBodySize};"
            cfg.commonHttpConfig
          ]
          ++ lib.mapAttrsToList upstreamBlock cfg.upstreams
          ++ map serverBlock (lib.attrValues cfg.virtualHosts)
          ++ [
            cfg.httpConfig
            cfg.appendHttpConfig
          ]
        );
        "nginx/sites-enabled/default" = lib.mkIf (cfg.virtualHosts != { } || cfg.httpConfig != "") { text = ""; };
      };
    })
  ];
}
