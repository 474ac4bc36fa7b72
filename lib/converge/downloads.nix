# Implements the option `downloads` of `store converge`, the command that tests a configuration script
# for idempotence. The option maps each URL that the script downloads to a file, or to arguments for
# `fetchurl`. Machines have no internet access, so a second machine serves each URL under its real host
# name, through the same mechanism as the option `impersonate`. This file returns the module of that machine.
{
  lib,
  pkgs,
  downloads,
  # The "FILE:LINE" at which `downloads` is defined, for error messages.
  where,
}:
let
  parseEntry =
    url: source:
    let
      parts = builtins.match "(https?)://([[:alnum:].-]*[[:alpha:]][[:alnum:].-]*)(:([1-9][0-9]*))?(/[^#]*)?(#.*)?" url;
      part = index: fallback: if lib.elemAt parts index == null then fallback else lib.elemAt parts index;
      tls = lib.head parts == "https";
    in
    if parts == null || part 1 "" == "localhost" then
      throw "${where}: '${url}' is not an http or https URL with the name of another host"
    else
      {
        inherit tls;
        host = part 1 "";
        port = builtins.fromJSON (part 3 (if tls then "443" else "80"));
        path = part 4 "/";
        file = "${
          if lib.isAttrs source && !lib.isDerivation source then pkgs.fetchurl (source // { inherit url; }) else source
        }";
      };
  entries = lib.mapAttrsToList parseEntry downloads;
  # This is a port that no URL has, because the proxy of ../machine/impersonate.nix listens on the URLs' ports.
  serverPort = lib.findFirst (port: lib.all (entry: entry.port != port) entries) null (lib.range 8080 9080);
in
{
  systemd.enable = false;
  environment.systemPackages = [ pkgs.python3 ];
  impersonatedRoutes = lib.unique (
    map (entry: {
      inherit (entry) host port tls;
      target = serverPort;
    }) entries
  );
  # downloads.py exits once its port is open, and leaves a child process that keeps serving.
  boot.postBootCommands = lib.escapeShellArgs [
    "python3"
    "-c"
    (builtins.readFile ./downloads.py)
    (builtins.toJSON entries)
    (toString serverPort)
  ];
}
