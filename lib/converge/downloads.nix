# Implements the option `downloads` of `store converge`, the command that tests a configuration script
# for idempotence. The option maps each URL that the script downloads to a file, or to arguments for
# `fetchurl`. Machines have no internet access, so a second machine serves each URL under its real host
# name. The module `server` configures that machine, which is `nodes.downloads`. The module `client` makes
# the machine under test resolve those host names to the server, and trust the server's TLS certificate.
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
  hosts = lib.unique (map (entry: entry.host) entries);
  hasTls = lib.any (entry: entry.tls) entries;

  # Anyone who can read the store can read these keys. That is harmless, because only this test's machine trusts them.
  keys =
    pkgs.runCommand "download-keys"
      {
        nativeBuildInputs = [ pkgs.openssl ];
        preferLocalBuild = true;
      }
      ''
        mkdir $out; cd $out
        new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -not_before 20200101000000Z -days 36500 -subj /CN=$name -keyout $name.key -out $name.crt "$@"; }
        new authority -addext keyUsage=critical,keyCertSign
        new server -CA authority.crt -CAkey authority.key -addext basicConstraints=CA:FALSE -addext subjectAltName=${
          lib.concatMapStringsSep "," (host: "DNS:${host}") hosts
        }
        rm authority.key
        openssl x509 -in authority.crt -noout -subject_hash >hash
      '';
in
{
  server = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.python3 ];
    # downloads.py exits once its ports are open, and leaves a child process that keeps serving.
    boot.postBootCommands = lib.escapeShellArgs [
      "python3"
      "-c"
      (builtins.readFile ./downloads.py)
      (builtins.toJSON entries)
      (lib.optionalString hasTls keys)
    ];
  };

  client = { nodes, ... }: {
    networking.hosts.${nodes.downloads.networking.primaryIPAddress} = hosts;
    environment.systemPackages = lib.optional hasTls pkgs.ca-certificates;
    # A boot script runs before any service starts. With `once`, it runs only at the first boot.
    boot.scripts.downloads = lib.mkIf hasTls {
      once = true;
      text = ''
        tee -a /etc/ssl/certs/ca-certificates.crt <${keys}/authority.crt >/usr/local/share/ca-certificates/downloads.crt
        ln -s /usr/local/share/ca-certificates/downloads.crt /etc/ssl/certs/$(<${keys}/hash).0
      '';
    };
  };
}
