# `services.httpd`, which configures Debian's Apache HTTP server with the options that NixOS has for it.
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
    linesOption
    listOption
    needsSystemd
    nullableOption
    option
    requiredOption
    submoduleOf
    withDefaultText
    ;
  cfg = config.services.httpd;

  locationType = submoduleOf {
    proxyPass = nullableOption types.str "The URL to which Apache proxies the requests for this location.";
    alias = nullableOption types.path "The directory that Apache serves at this location.";
    index = nullableOption types.str "The files to serve for a directory, for Apache's `DirectoryIndex` directive.";
    priority =
      option types.int 1000
        "The position of this location in the configuration. Locations with lower numbers come first.";
    extraConfig = linesOption "Additional lines for this `Location` block.";
  };
  listenerType = submoduleOf {
    ip = option types.str "*" "The IP address on which the virtual host listens.";
    port = requiredOption types.port "The port on which the virtual host listens.";
    ssl = boolOption false "Whether the virtual host uses TLS on this port.";
  };
  hostModule = { name, ... }: {
    options = {
      # The option reference shows the default as NAME, the host's attribute name in `virtualHosts`.
      hostName = withDefaultText "NAME" (
        option types.str name "The name of the virtual host, for Apache's `ServerName` directive."
      );
      serverAliases = listOption types.str "Other names of the virtual host, for Apache's `ServerAlias` directive.";
      adminAddr = nullableOption types.str "The email address of the virtual host's administrator, for Apache's `ServerAdmin` directive.";
      listen = option (types.listOf listenerType) [
        { port = 80; }
      ] "The addresses and ports on which the virtual host listens.";
      sslServerCert = nullableOption types.path "The virtual host's TLS certificate, for Apache's `SSLCertificateFile` directive.";
      sslServerKey = nullableOption types.path "The virtual host's private TLS key, for Apache's `SSLCertificateKeyFile` directive.";
      documentRoot = nullableOption types.path "The directory that the virtual host serves.";
      locations = attrsOption locationType "The `Location` blocks of the virtual host, by URL path.";
      extraConfig = linesOption "Additional lines for this `VirtualHost` block.";
    };
  };

  # The following functions return lines of Apache's configuration, as strings or nested lists of strings.
  block =
    tag: argument: lines:
    "<${tag} ${argument}>\n${lib.concatLines (lib.flatten lines)}</${tag}>";
  directives = lib.mapAttrsToList (name: value: lib.optional (value != null) "${name} \"${value}\"");
  grantAccess =
    directory:
    lib.optional (directory != null) (
      block "Directory" "\"${directory}\"" [
        "Options Indexes FollowSymLinks"
        "Require all granted"
      ]
    );
  addressOf = listener: "${listener.ip}:${toString listener.port}";

  locationLines = location: [
    (lib.optional (location.alias != null) "Alias \"${location.path}\" \"${location.alias}\"")
    (grantAccess location.alias)
    (block "Location" "\"${location.path}\"" [
      (directives {
        ProxyPass = location.proxyPass;
        ProxyPassReverse = location.proxyPass;
      })
      (lib.optional (location.index != null) "DirectoryIndex ${location.index}")
      location.extraConfig
    ])
  ];
  sortedLocations =
    host:
    lib.sort (a: b: a.priority < b.priority) (
      lib.mapAttrsToList (path: location: location // { inherit path; }) host.locations
    );
  hostBlock =
    host: listener:
    block "VirtualHost" (addressOf listener) [
      (directives {
        ServerName = host.hostName;
        ServerAdmin = host.adminAddr;
        DocumentRoot = host.documentRoot;
      })
      (map (alias: "ServerAlias ${alias}") host.serverAliases)
      (lib.optionals listener.ssl [
        "SSLEngine on"
        (directives {
          SSLCertificateFile = host.sslServerCert;
          SSLCertificateKeyFile = host.sslServerKey;
        })
      ])
      (grantAccess host.documentRoot)
      (map locationLines (sortedLocations host))
      host.extraConfig
    ];

  hosts = lib.attrValues cfg.virtualHosts;
  listeners = lib.concatMap (host: host.listen) hosts;
  usesProxy = lib.any (location: location.proxyPass != null) (
    lib.concatMap (host: lib.attrValues host.locations) hosts
  );
  modules =
    cfg.extraModules
    ++ lib.optional usesProxy "proxy_http"
    ++ lib.optional (lib.any (listener: listener.ssl) listeners) "ssl";
  moduleNames = lib.filter lib.isString modules;
in
{
  options.services.httpd = {
    enable = boolOption false "Whether to run the Apache HTTP server, as the unit `httpd`. If there is no virtual host, Apache serves Debian's default site.";
    adminAddr = nullableOption types.str "The email address of the server's administrator, for Apache's `ServerAdmin` directive.";
    extraModules = listOption (types.either types.str types.attrs) "Apache modules to enable. Each is a name for a2enmod(8), or a set `{ name, path }`. Debian's `libapache2-mod-*` packages enable their modules themselves.";
    enablePHP = boolOption false "Whether Apache runs PHP scripts.";
    virtualHosts = attrsOption (types.submodule hostModule) "Apache's virtual hosts, by name.";
    extraConfig = linesOption "Additional lines for Apache's global configuration.";
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.httpd" options.services.httpd.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.apache2 ] ++ lib.optional cfg.enablePHP pkgs.libapache2-mod-php;
      systemd.services.apache2.aliases = [ "httpd.service" ];
      # A boot script runs before any unit starts. With `once`, it runs only at the first boot.
      boot.scripts."services.httpd.extraModules" = lib.mkIf (moduleNames != [ ]) {
        text = "a2enmod -q ${lib.escapeShellArgs moduleNames}";
        once = true;
      };
      environment.etc = {
        "apache2/conf-enabled/zz-store.conf".text = lib.concatLines (
          lib.flatten [
            (directives {
              ServerName = config.networking.hostName;
              ServerAdmin = cfg.adminAddr;
            })
            (map (module: "LoadModule ${module.name}_module \"${module.path}\"") (lib.filter lib.isAttrs modules))
            cfg.extraConfig
          ]
        );
        "apache2/ports.conf" = lib.mkIf (hosts != [ ]) {
          text = lib.concatLines (lib.unique (map (listener: "Listen ${addressOf listener}") listeners));
        };
        "apache2/sites-enabled/000-default.conf" = lib.mkIf (hosts != [ ]) {
          text = lib.concatLines (lib.concatMap (host: map (hostBlock host) host.listen) hosts);
        };
      };
    })
  ];
}
