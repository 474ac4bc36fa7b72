# `pkgs.runTest`: from a spec to the derivation whose output is the test's report.
{
  lib,
  pkgs,
  debian,
}:
spec:
let
  manifest = import ./manifest.nix { inherit lib debian; };

  inherit
    (lib.evalModules {
      modules = [ ./options.nix ];
      definitions = [ { where = "the spec"; value = spec; } ];
      specialArgs = { inherit pkgs; };
    })
    config
    ;

  whereIs = name: (lib.head config.nodes.${name}).where;

  evaluate =
    number: name:
    if builtins.match "[[:alnum:]_][[:alnum:]_-]{0,62}" name == null then
      throw "${whereIs name}: the name of a node is up to 63 letters, digits, '_' and '-', not '${name}'"
    else
      lib.nameValuePair name (
        lib.evalModules {
          prefix = [ "nodes" name ];
          modules = [ ../machine { virtualisation.nodeNumber = lib.mkDefault number; } ];
          definitions = config.defaults ++ config.nodes.${name};
          specialArgs = { inherit name nodes pkgs; };
        }
      );
  evaluated = lib.listToAttrs (lib.imap1 evaluate (lib.attrNames config.nodes));
  nodes = lib.mapAttrs (_: node: node.unchecked) evaluated;

  testScript = import ../base/crlf.nix (lib.toFunction config.testScript { inherit nodes; });

  # `key` gives what no two nodes may share.
  distinct =
    what: key:
    let
      groups = lib.attrValues (builtins.groupBy key (lib.attrNames nodes));
      clash = lib.concatLists (lib.filter (group: lib.length group > 1) groups);
    in
    clash == [ ] || throw "${whereIs (lib.elemAt clash 1)}: the nodes ${lib.head clash} and ${lib.elemAt clash 1} have the same ${what}";

  machines = lib.mapAttrsToList (
    name: node:
    manifest {
      inherit name;
      inherit (node) config;
      where = whereIs name;
      scriptInputs = lib.substring 0 0 testScript;
    }
  ) evaluated;

  # `harness` changes with the code that runs tests, so a new release reruns them.
  harness = __harness null;

  bootImage = debian.builtin "boot-image" {
    name = "boot-image";
    inherit harness;
    kernel = debian.tree {
      name = "linux";
      packages = [ "linux-image-cloud-amd64" ];
      only = "linux-";
    };
  };
in
assert distinct "nodeNumber" (name: toString nodes.${name}.virtualisation.nodeNumber);
assert distinct "name in Python" (lib.replaceStrings [ "-" ] [ "_" ]);
debian.builtin "vm-test" {
  name = lib.sanitizeDerivationName "vm-test-${config.name}";
  testName = config.name;
  inherit bootImage harness testScript;
  inherit (config) cache globalTimeout;
  machines = builtins.toJSON machines;
  python = debian.root "python-root" "${debian.packages.python3}";
  qemu = debian.tree {
    name = "qemu";
    packages = [ "e2fsprogs" "qemu-system-x86" ];
  };
}
// {
  inherit nodes;
  inherit (config) meta;
}
