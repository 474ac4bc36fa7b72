# The option `impersonate`, with which a machine answers for the name of an outside service, such as api.example.com.
#
# That machine runs HAProxy, which accepts HTTP and HTTPS for the name, and passes each connection on to a local port.
# Every machine of the test resolves the name to that machine, and trusts a certificate authority that is made for the
# test. A *route* is `{ host, port, tls, target }`: connections for `host` that arrive at `port` go to the port `target`.
{
  config,
  lib,
  name,
  # The configuration of each machine of the test, by name.
  nodes,
  options,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix) attrsOption listOption;

  routes = config.impersonatedRoutes;
  hostsOf = routes: lib.unique (map (route: route.host) routes);
  impersonators = lib.filterAttrs (_: node: node.impersonatedRoutes != [ ]) nodes;
  tlsHosts = hostsOf (
    lib.filter (route: route.tls) (lib.concatMap (node: node.impersonatedRoutes) (lib.attrValues impersonators))
  );

  # Returns the IPv4 address at which this machine reaches `node`, on a network that they share if there is one.
  addressOf =
    node:
    let
      onSharedNetwork =
        index: vlan:
        lib.optionals (lib.elem vlan config.virtualisation.vlans)
          node.networking.interfaces."eth${toString index}".ipv4.addresses;
      addresses = map (entry: entry.address) (lib.concatLists (lib.imap1 onSharedNetwork node.virtualisation.vlans));
    in
    lib.findFirst (address: address != "") "127.0.0.1" (addresses ++ [ node.networking.primaryIPAddress ]);

  # Anyone who can read the store can read the server's key. That is harmless, because only the machines of a test
  # trust the authority.
  certificates =
    pkgs.runCommand "impersonation-certificates"
      {
        nativeBuildInputs = [ pkgs.openssl ];
        preferLocalBuild = true;
        names = lib.concatMapStringsSep "," (host: "DNS:${host}") tlsHosts;
      }
      ''
        mkdir $out
        new() {
          openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -not_before 20200101000000Z -days 36500 \
            -subj "/CN=$1" -keyout "$1.key" -out "$1.crt" "''${@:2}"
        }
        new authority -addext keyUsage=critical,keyCertSign
        new server -CA authority.crt -CAkey authority.key -addext basicConstraints=CA:FALSE -addext "subjectAltName=$names"
        cat server.crt server.key > $out/server.pem
        cp authority.crt $out
        openssl x509 -in authority.crt -noout -subject_hash > $out/hash
      '';

  # Debian, Ubuntu and Alpine keep their trusted certificates in this file, and Go looks for it on any system.
  mainBundle = "/etc/ssl/certs/ca-certificates.crt";
  # These variables make OpenSSL, Python's requests and Node.js read the file above. The last two have their own lists.
  bundleVariables = [
    "SSL_CERT_FILE"
    "REQUESTS_CA_BUNDLE"
    "NODE_EXTRA_CA_CERTS"
  ];
  trustAuthority = ''
    mkdir -p /etc/ssl/certs /usr/local/share/ca-certificates
    cp ${certificates}/authority.crt /usr/local/share/ca-certificates/impersonation.crt
    ln -sf /usr/local/share/ca-certificates/impersonation.crt "/etc/ssl/certs/$(< ${certificates}/hash).0"
    touch ${mainBundle}
    # The second and the third file are those of Fedora and of SUSE.
    for bundle in ${mainBundle} /etc/pki/tls/certs/ca-bundle.crt /etc/ssl/ca-bundle.pem \
      ${lib.concatMapStringsSep " " (variable: ''"''${${variable}-}"'') bundleVariables}; do
      if [[ -f $bundle && -w $bundle && $(< "$bundle") != *"$(< ${certificates}/authority.crt)"* ]]; then
        { echo; cat ${certificates}/authority.crt; } >> "$bundle"
      fi
    done
  '';

  # A server that listens on port 80 itself needs no proxy there.
  proxiedRoutes = lib.filter (route: route.tls || route.target != route.port) routes;
  proxiedPorts = lib.unique (map (route: route.port) proxiedRoutes);
  frontend =
    port:
    let
      own = lib.filter (route: route.port == port) proxiedRoutes;
      first = lib.head own;
      # After the TLS handshake, any protocol may follow. Plain HTTP has to be parsed, to find the host's name.
      mode = if first.tls then "tcp" else "http";
      requestedHost = if first.tls then "ssl_fc_sni" else "req.hdr(host),host_only";
      server = route: ''
        use-server ${route.host} if { ${requestedHost} -i ${route.host} }
        server ${route.host} 127.0.0.1:${toString route.target} weight ${if route == first then "1" else "0"}
      '';
    in
    ''
      listen port-${toString port}
      mode ${mode}
      bind 0.0.0.0:${toString port} ${lib.optionalString first.tls "ssl crt ${certificates}/server.pem"}
      ${lib.concatMapStrings server own}
    '';
  proxySettings = pkgs.writeText "impersonation.cfg" ''
    global
    maxconn 400
    nbthread 1
    defaults
    retries 0
    timeout connect 1m
    timeout client 1d
    timeout server 1d
    ${lib.concatMapStrings frontend proxiedPorts}
  '';
  # HAProxy runs with its own copy of Debian's libraries, so that it works in any container image too.
  proxyFiles = (import ../pkgs/debian.nix).tree {
    name = "haproxy";
    packages = "haproxy";
  };
  libraries = "${proxyFiles}/usr/lib/x86_64-linux-gnu";

  isHostName = host: builtins.match "[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?" host != null;
  check = assertion: message: {
    inherit (options.impersonate) where;
    inherit assertion message;
  };
  otherImpersonatorsOf =
    host: lib.attrNames (lib.filterAttrs (_: node: node.impersonate ? ${host}) (removeAttrs nodes [ name ]));
  assertionsFor = host: target: [
    (check (isHostName host) "impersonate has '${host}', which is not a host name\nhint: leave out the scheme, the port and the path, as in \"api.example.com\"")
    (check (otherImpersonatorsOf host == [ ]) "${toString (otherImpersonatorsOf host)} impersonates ${host} too")
    (check (!lib.elem target proxiedPorts) "impersonate.\"${host}\" is ${toString target}, but the proxy needs that port\nhint: let the server speak plain HTTP on another port, such as 8080")
  ];
in
{
  options = {
    impersonate = attrsOption types.port "Outside host names for which this machine [answers](../guides/machines.md#outside-services), each with the machine's port that serves it in plain HTTP. All machines reach that port through the name, with HTTP and with HTTPS.";
    impersonatedRoutes = listOption types.raw "The routes that this machine's proxy serves." // {
      internal = true;
    };
  };

  config = {
    impersonatedRoutes = lib.concatLists (
      lib.mapAttrsToList (host: target: [
        { inherit host target; port = 80; tls = false; }
        { inherit host target; port = 443; tls = true; }
      ]) config.impersonate
    );
    assertions = lib.concatLists (lib.mapAttrsToList assertionsFor config.impersonate);

    networking.hosts = lib.mkMerge (
      lib.mapAttrsToList (_: node: { ${addressOf node} = hostsOf node.impersonatedRoutes; }) impersonators
    );
    environment = lib.mkIf (tlsHosts != [ ]) {
      systemPackages = lib.mkIf (config.image == null) [ pkgs.ca-certificates ];
      # The priority 1400 yields to a container image's own variables.
      variables = lib.genAttrs bundleVariables (_: lib.mkOverride 1400 mainBundle);
    };

    # A boot script runs before any service starts. With `once`, it runs only at the first boot.
    boot.scripts."impersonate (certificates)" = lib.mkIf (tlsHosts != [ ]) {
      once = true;
      text = trustAuthority;
    };
    # With -D, HAProxy exits once its ports are open, and leaves a child process that keeps serving.
    boot.scripts.impersonate = lib.mkIf (proxiedRoutes != [ ]) {
      text = ''
        OPENSSL_CONF=/dev/null exec ${libraries}/ld-linux-x86-64.so.2 --library-path ${libraries} \
          ${proxyFiles}/usr/sbin/haproxy -D -f ${proxySettings}
      '';
    };
  };
}
