# `pkgs.runTest`, which turns a spec into a derivation. A spec is the set that describes a test,
# with the options in options.nix. Each attribute of its `nodes` describes one machine, which runs
# as a guest (a QEMU virtual machine) or as a container. Building the derivation runs the test, and
# its output is the test's report.
#
# The builtins whose names start with `__` are defined in eval/host. Those that are called with
# `null` ignore their argument.
{
  lib,
  pkgs,
  # See ../pkgs/debian.nix. `debian.builtin` creates a derivation that `store` builds with its own code.
  debian,
  # The `repositories`, `variants` and `replacements` with which `pkgs` was imported; see options.nix.
  settings,
}@scope:
spec:
let
  evaluatedSpec = lib.evalModules {
    modules = [ ./options.nix ];
    definitions = [
      {
        where = "the spec";
        value = spec;
      }
    ];
    specialArgs = { inherit pkgs; };
    hint = _: "\nhint: a machine's options belong in nodes.NAME, or in defaults";
  };
  # `unchecked` is the configuration without the check for unknown options.
  config = evaluatedSpec.unchecked;

  # A spec that sets `repositories`, `variants` or `replacements` gets a new package set.
  specSettings = lib.filterAttrs (_: value: value != [ ] && value != { }) {
    inherit (config) repositories variants replacements;
  };
  pkgs =
    if specSettings == { } then
      scope.pkgs
    else
      import ../pkgs (
        settings
        // specSettings
        // lib.optionalAttrs (specSettings ? variants) { variantsLocation = evaluatedSpec.options.variants.where; }
      );

  # The modules that define each machine. The spec's own modules extend those of a Compose service.
  serviceDefinitions = lib.optionalAttrs (config.compose != null) (
    import ./compose.nix { inherit lib; } config.compose
  );
  nodeDefinitions =
    serviceDefinitions
    // lib.mapAttrs (name: definitions: serviceDefinitions.${name} or [ ] ++ definitions) config.nodes;

  # Returns the "FILE:LINE" of a node's first definition.
  nodeLocation = name: (lib.head nodeDefinitions.${name}).where;

  unknownOptionHint =
    path:
    if
      lib.elem (lib.elemAt path 2) [
        "services"
        "programs"
      ]
    then
      "\nhint: for any other service or program, name Debian's package in environment.systemPackages; its service then starts, and environment.etc configures it"
    else
      "\nhint: docs/reference/options.md lists all options";

  evaluateNode =
    number: name:
    if builtins.match "[[:alnum:]_][[:alnum:]_-]{0,62}" name == null then
      throw "${nodeLocation name}: the name of a node is up to 63 letters, digits, '_' and '-', not '${name}'"
    else
      lib.nameValuePair name (
        lib.evalModules {
          prefix = [
            "nodes"
            name
          ];
          modules = [
            ../machine
            { virtualisation.nodeNumber = lib.mkDefault number; }
          ];
          definitions = config.defaults ++ nodeDefinitions.${name};
          specialArgs = { inherit name nodes pkgs; };
          hint = unknownOptionHint;
        }
      );
  evaluatedNodes = lib.listToAttrs (lib.imap1 evaluateNode (lib.attrNames nodeDefinitions));
  # Older NixOS tests write `nodes.NAME.config.OPTION` for `nodes.NAME.OPTION`, so both forms work.
  nodes = lib.mapAttrs (_: node: node.unchecked // { config = node.unchecked; }) evaluatedNodes;

  script = import ./script.nix {
    inherit
      lib
      pkgs
      debian
      config
      nodes
      ;
    casesLocation = evaluatedSpec.options.cases.where;
  };

  # Throws if `keyOf` returns the same string for two nodes' names, and otherwise returns true.
  checkUnique =
    description: keyOf:
    let
      groups = lib.attrValues (builtins.groupBy keyOf (lib.attrNames nodes));
      clashing = lib.concatLists (lib.filter (group: lib.length group > 1) groups);
    in
    clashing == [ ]
    || throw "${nodeLocation (lib.elemAt clashing 1)}: the nodes ${lib.head clashing} and ${lib.elemAt clashing 1} have the same ${description}";

  # The hash of the sources of `store` itself. As an input, it makes a new release run all tests again.
  harness = __harness null;

  makeKernelParts = kernel: extraModulePackages: {
    inherit (kernel) files;
    bootImage = debian.builtin "boot-image" {
      name = "boot-image";
      inherit harness;
      kernel = kernel.files;
    };
    modules = kernel.modulesWith extraModulePackages;
  };
  # Most machines have the default kernel, so its derivations are evaluated only once.
  defaultKernelParts = makeKernelParts pkgs.linuxPackages [ ];
  kernelParts =
    kernel: extraModulePackages:
    if extraModulePackages == [ ] && kernel.kernel == pkgs.linuxPackages.kernel then
      defaultKernelParts
    else
      makeKernelParts kernel extraModulePackages;

  isGuest = name: evaluatedNodes.${name}.config.virtualisation.backend == "qemu";
  hasGuest = lib.any isGuest (lib.attrNames nodes);
  hasContainer = !lib.all isGuest (lib.attrNames nodes);

  # The rebuilt packages to install in place of Debian packages that the machines need as dependencies.
  substitutes = pkgs.__substitutesFor (toString (map (machine: machine.references) machines));
  # For each machine, its JSON description (`manifest`) and the store paths that it uses (`references`).
  machines = lib.mapAttrsToList (
    name: node:
    import ./manifest.nix {
      inherit
        lib
        pkgs
        debian
        name
        nodes
        substitutes
        kernelParts
        ;
      inherit (node) config options;
      where = nodeLocation name;
      scriptInputs = script.storePaths;
      screenCalls =
        if isGuest name then script.possibleScreenCalls name else script.definiteScreenCalls (!hasGuest) name;
      hardwareCalls = script.hardwareCalls (!hasGuest) name;
      kernelCalls = script.kernelCalls name;
      isLinted = script.options.lint;
    }
  ) evaluatedNodes;

  testDerivation =
    { interactive }:
    debian.builtin "vm-test" {
      name = lib.sanitizeDerivationName "vm-test-${config.name}";
      testName = config.name;
      testScript = script.text;
      cases = builtins.toJSON script.cases;
      scriptOptions = builtins.toJSON script.options;
      inherit harness interactive;
      inherit (config) globalTimeout;
      cache = config.cache && !interactive;
      # These two attributes only put facts about the host into the test's cache key.
      accelerator = lib.optionalString hasGuest (__accelerator null);
      containerHost = lib.optionalString hasContainer (__containerHost null);
      # `store` boots this image briefly to find out whether KVM works on the host.
      bootImage = lib.optionalString hasGuest defaultKernelParts.bootImage;
      machines = builtins.toJSON (map (machine: machine.manifest) machines);
      python = debian.root "python-root" script.packages;
      qemu = lib.optionalString hasGuest (
        debian.tree {
          name = "qemu";
          packages = [
            "e2fsprogs"
            "qemu-system-x86"
          ];
        }
      );
    };
in
# Forcing `evaluatedSpec.config` reports any unknown option.
assert builtins.seq evaluatedSpec.config true;
assert checkUnique "nodeNumber" (name: toString evaluatedNodes.${name}.config.virtualisation.nodeNumber);
assert checkUnique "name in Python" (lib.replaceStrings [ "-" ] [ "_" ]);
testDerivation { interactive = false; }
// {
  inherit nodes;
  inherit (config) meta;
  driverInteractive = testDerivation { interactive = true; };

  # The `store vm` command reads the following attributes.
  hasScript = script.options.exists;
  caseNames = lib.attrNames config.cases;
  inherit (script) caseFiles;
  scriptFile = script.file;
  # These are the modules, as written and before merging, that define `cases` and `testScript`. The
  # positions of those attributes let the command turn a line of Python into a line of the spec.
  casesAt = lib.findFirst (module: module ? cases) { } evaluatedSpec.written;
  scriptAt = lib.findFirst (module: module ? testScript) { } evaluatedSpec.written;
}
