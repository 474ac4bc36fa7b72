# The pinned URLs: a node that serves them under their own names, and what the machine needs to trust it.
{ lib, pkgs, downloads, problem }:
let
  parse =
    url: given:
    let
      parts = builtins.match "(https?)://([[:alnum:].-]*[[:alpha:]][[:alnum:].-]*)(:([1-9][0-9]*))?(/[^#]*)?(#.*)?" url;
      part = n: otherwise: if lib.elemAt parts n == null then otherwise else lib.elemAt parts n;
      tls = lib.head parts == "https";
    in
    if parts == null || part 1 "" == "localhost" then
      problem [ "downloads" ] "'${url}' is not an http or https URL with the name of another host"
    else
      {
        inherit tls;
        host = part 1 "";
        port = builtins.fromJSON (part 3 (if tls then "443" else "80"));
        path = part 4 "/";
        file = "${if lib.isAttrs given && !lib.isDerivation given then pkgs.fetchurl (given // { inherit url; }) else given}";
      };
  all = lib.mapAttrsToList parse downloads;
  hosts = lib.unique (map (it: it.host) all);
  hasTls = lib.any (it: it.tls) all;

  # Whoever can read the store has the keys. Only this test's machine trusts them.
  keys = pkgs.runCommand "download-keys" { nativeBuildInputs = [ pkgs.openssl ]; preferLocalBuild = true; } ''
    mkdir $out; cd $out
    new() { name=$1; shift; openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -not_before 20200101000000Z -days 36500 -subj /CN=$name -keyout $name.key -out $name.crt "$@"; }
    new authority -addext keyUsage=critical,keyCertSign
    new server -CA authority.crt -CAkey authority.key -addext basicConstraints=CA:FALSE -addext subjectAltName=${lib.concatMapStringsSep "," (it: "DNS:${it}") hosts}
    rm authority.key
    openssl x509 -in authority.crt -noout -subject_hash >hash
  '';
in
{
  server = {
    systemd.enable = false;
    environment.systemPackages = [ pkgs.python3 ];
    # It returns once it listens.
    boot.postBootCommands = lib.escapeShellArgs [ "python3" "-c" (builtins.readFile ./downloads.py) (builtins.toJSON all) (lib.optionalString hasTls keys) ];
  };

  client = { nodes, ... }: {
    networking.hosts.${nodes.downloads.networking.primaryIPAddress} = hosts;
    environment.systemPackages = lib.optional hasTls pkgs.ca-certificates;
    boot.scripts.downloads = lib.mkIf hasTls {
      once = true;
      text = ''
        tee -a /etc/ssl/certs/ca-certificates.crt <${keys}/authority.crt >/usr/local/share/ca-certificates/downloads.crt
        ln -s /usr/local/share/ca-certificates/downloads.crt /etc/ssl/certs/$(<${keys}/hash).0
      '';
    };
  };
}
