# `pkgs.runConverge`, which turns a spec for `store converge` into a derivation. The spec is a set
# with the options in options.nix. It names a configuration script, which consists of *actions*:
# shell commands, Puppet resources or Ansible tasks. Building the derivation checks that the
# script is idempotent and converges, and the derivation's output is the report.
#
# The builtins whose names start with `__` are defined in eval/host.
{
  lib,
  pkgs,
  # See ../pkgs/debian.nix. `debian.builtin` creates a derivation that `store` builds with its own code.
  debian,
}:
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
    hint = _: "\nhint: a machine's options belong in `machine`; docs/reference/options.md lists the options of the spec itself";
  };
  inherit (evaluatedSpec) config;

  # A Nix set has no order, so the actions are sorted by their position in the spec's file.
  # `written` lists the spec's modules before they are merged, so their attributes still have positions.
  writtenActions = lib.foldl' (all: module: all // module.actions or { }) { } evaluatedSpec.written;
  positionOf = name: builtins.unsafeGetAttrPos name writtenActions;
  lineAndColumn = name: [
    ((positionOf name).line or 0)
    ((positionOf name).column or 0)
  ];
  describeAction =
    name:
    let
      inherit (config.actions.${name}) after run;
      position = positionOf name;
    in
    {
      inherit name after;
      place = if position == null then null else "${__shown position.file}:${toString position.line}";
      # The imported function converts CRLF line endings to LF.
      run = import ../base/crlf.nix (if lib.isPath run then builtins.readFile run else "${run}");
    };
  actions = map describeAction (
    lib.sort (a: b: lineAndColumn a < lineAndColumn b) (lib.attrNames config.actions)
  );

  # The packages to install for Puppet or Ansible, and the `description` that tools/converge reads.
  tool =
    if config.puppet.manifest != null then
      import ./puppet.nix {
        inherit lib pkgs;
        inherit (config) puppet;
      }
    else if config.ansible.playbook != null then
      import ./ansible.nix {
        inherit lib pkgs;
        inherit (config) ansible;
      }
    else
      null;
  downloads = import ./downloads.nix {
    inherit lib pkgs;
    inherit (config) downloads;
    inherit (evaluatedSpec.options.downloads) where;
  };
  hasDownloads = config.downloads != { };
  scriptCount = lib.count lib.id [
    (actions != [ ])
    (config.puppet.manifest != null)
    (config.ansible.playbook != null)
  ];

  script = {
    inherit actions;
    inherit (config) timeout reuseMachine;
    tool = tool.description or null;
    ignore = with config.ignore; {
      file = files;
      unit = units;
      process = processes;
      port = ports;
      mount = mounts;
      route = routes;
      rule = rules;
      interface = interfaces;
      address = addresses;
      neighbour = neighbours;
      inherit firewall traffic ipc;
      sysctl = sysctls;
      module = modules;
      device = devices;
    };
    ignoreDefaults = config.ignore.defaults;
  };

  # This test never runs. It exists so that `runTest` computes the description of the machines,
  # which `withFlags` below copies into the derivation of the check.
  network = pkgs.runTest {
    # A test's machines get every package whose store path occurs in `testScript`. So listing the
    # actions' store paths here installs the packages that the actions use.
    testScript = import ../test/store-paths.nix lib (builtins.toJSON script);
    # A container is faster than QEMU, but a container with systemd needs subordinate user IDs on
    # the host. The priority 1400 beats the option's own default (1500), and yields to the user's
    # `mkDefault` (1000). `__backend` returns the value of `--backend`, or else its argument.
    defaults = { config, ... }: {
      virtualisation.backend = lib.mkOverride 1400 (
        __backend (if config.systemd.enable && !__hostHasContainers null then "qemu" else "container")
      );
    };
    nodes = lib.optionalAttrs hasDownloads { inherit downloads; } // {
      machine.imports =
        map (definition: definition.value) config.machine
        ++ [
          {
            environment.systemPackages = tool.packages or [ ];
            environment.variables.DEBIAN_FRONTEND = lib.mkDefault "noninteractive";
          }
        ];
    };
  };

  # Returns the derivation. The `store converge` command calls this with the values of its flags.
  withFlags =
    flags:
    let
      testName = if config.name == null then flags.name else config.name;
      # `planOnly` (the flag `--plan`) only prints which sequences of actions would run. For shell
      # actions that needs no machine. Puppet and Ansible have to run on the machine to list their actions.
      needsMachine = tool != null || !flags.planOnly;
      json = builtins.toJSON (
        script
        // {
          inherit (flags) planOnly;
          pairwise = config.pairwise || flags.pairwise;
        }
      );
    in
    debian.builtin "converge" (
      {
        inherit testName;
        name = lib.sanitizeDerivationName "converge-${testName}";
        script = if needsMachine then json else builtins.unsafeDiscardStringContext json;
        # The hash of the sources of `store` itself. As an input, it makes a new release run the check again.
        harness = __harness null;
      }
      // lib.optionalAttrs needsMachine {
        inherit (network)
          machines
          qemu
          bootImage
          globalTimeout
          accelerator
          containerHost
          ;
      }
    );

  lastModule = lib.last evaluatedSpec.written;
  specLocation = lib.locate (lib.head (lib.attrNames lastModule ++ [ "" ])) lastModule "the spec";
in
if scriptCount != 1 then
  throw "${specLocation}: the spec needs one of `actions`, `puppet.manifest` and `ansible.playbook`, and has ${toString scriptCount}"
else
  withFlags {
    name = "converge";
    planOnly = false;
    pairwise = false;
  }
  // {
    inherit withFlags;
    inherit (network) nodes;
  }
