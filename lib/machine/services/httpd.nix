# Debian's Apache.
{ config, lib, options, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ../common.nix) derived flag lines list needsSystemd option optional record required set;
  cfg = config.services.httpd;

  location = record {
    proxyPass = optional types.str "The URL that it is a proxy for.";
    alias = optional types.path "The folder that it serves.";
    index = optional types.str "`DirectoryIndex`";
    priority = option types.int 1000 "Locations are written from the lowest on.";
    extraConfig = lines "Further lines.";
  };
  host = { name, ... }: {
    options = {
      hostName = derived "NAME" (option types.str name "`ServerName`");
      serverAliases = list types.str "`ServerAlias`";
      adminAddr = optional types.str "`ServerAdmin`";
      listen = option (types.listOf (record {
        ip = option types.str "*" "The address.";
        port = required types.port "The port.";
        ssl = flag false "Whether with TLS.";
      })) [ { port = 80; } ] "Where it listens.";
      sslServerCert = optional types.path "`SSLCertificateFile`";
      sslServerKey = optional types.path "`SSLCertificateKeyFile`";
      documentRoot = optional types.path "The folder that it serves.";
      locations = set location "By their path.";
      extraConfig = lines "Further lines.";
    };
  };

  block = tag: subject: lines: "<${tag} ${subject}>\n${lib.concatLines (lib.flatten lines)}</${tag}>";
  directives = all: lib.mapAttrsToList (name: value: lib.optional (value != null) "${name} \"${value}\"") all;
  grant = folder: lib.optional (folder != null) (block "Directory" "\"${folder}\"" [ "Options Indexes FollowSymLinks" "Require all granted" ]);
  address = at: "${at.ip}:${toString at.port}";

  locationText = it: [
    (lib.optional (it.alias != null) "Alias \"${it.path}\" \"${it.alias}\"")
    (grant it.alias)
    (block "Location" "\"${it.path}\"" [
      (directives { ProxyPass = it.proxyPass; ProxyPassReverse = it.proxyPass; })
      (lib.optional (it.index != null) "DirectoryIndex ${it.index}")
      it.extraConfig
    ])
  ];
  hostText = it: at: block "VirtualHost" (address at) [
    (directives { ServerName = it.hostName; ServerAdmin = it.adminAddr; DocumentRoot = it.documentRoot; })
    (map (alias: "ServerAlias ${alias}") it.serverAliases)
    (lib.optionals at.ssl [ "SSLEngine on" (directives { SSLCertificateFile = it.sslServerCert; SSLCertificateKeyFile = it.sslServerKey; }) ])
    (grant it.documentRoot)
    (map locationText (lib.sort (a: b: a.priority < b.priority) (lib.mapAttrsToList (path: it: it // { inherit path; }) it.locations)))
    it.extraConfig
  ];

  hosts = lib.attrValues cfg.virtualHosts;
  listens = lib.concatMap (it: it.listen) hosts;
  isProxy = lib.any (it: it.proxyPass != null) (lib.concatMap (it: lib.attrValues it.locations) hosts);
  modules = cfg.extraModules ++ lib.optional isProxy "proxy_http" ++ lib.optional (lib.any (at: at.ssl) listens) "ssl";
  named = lib.filter lib.isString modules;
in
{
  options.services.httpd = {
    enable = flag false "Whether to run it, as the unit `httpd`. Without a virtual host, it serves Debian's default site.";
    adminAddr = optional types.str "`ServerAdmin`";
    extraModules = list (types.either types.str types.attrs) "Names for a2enmod(8), or each `{ name, path }`. Debian's `libapache2-mod-*` packages enable their own.";
    enablePHP = flag false "Whether it runs PHP.";
    virtualHosts = set (types.submodule host) "The `VirtualHost` blocks.";
    extraConfig = lines "Further lines.";
  };

  config = lib.mkMerge [
    { assertions = [ (needsSystemd config "services.httpd" options.services.httpd.enable cfg.enable) ]; }
    (lib.mkIf cfg.enable {
      environment.systemPackages = [ pkgs.apache2 ] ++ lib.optional cfg.enablePHP pkgs.libapache2-mod-php;
      systemd.services.apache2.aliases = [ "httpd.service" ];
      boot.scripts."services.httpd.extraModules" = lib.mkIf (named != [ ]) { text = "a2enmod -q ${lib.escapeShellArgs named}"; once = true; };
      environment.etc = {
        "apache2/conf-enabled/zz-store.conf".text = lib.concatLines (lib.flatten [
          (directives { ServerName = config.networking.hostName; ServerAdmin = cfg.adminAddr; })
          (map (it: "LoadModule ${it.name}_module \"${it.path}\"") (lib.filter lib.isAttrs modules))
          cfg.extraConfig
        ]);
        "apache2/ports.conf" = lib.mkIf (hosts != [ ]) { text = lib.concatLines (lib.unique (map (at: "Listen ${address at}") listens)); };
        "apache2/sites-enabled/000-default.conf" = lib.mkIf (hosts != [ ]) {
          text = lib.concatLines (lib.concatMap (it: map (hostText it) it.listen) hosts);
        };
      };
    })
  ];
}
