# `pkgs.runConverge`: from a spec to the derivation whose output is the report of `store converge`.
{ lib, pkgs, debian }:
spec:
let
  top = lib.evalModules {
    modules = [ ./options.nix ];
    definitions = [ { where = "the spec"; value = spec; } ];
    specialArgs = { inherit pkgs; };
    hint = _: "\nhint: a machine's options belong in `machine`; docs/guides/converge.md lists the others";
  };
  inherit (top) config;
  problem = option: text: throw "${(lib.attrByPath option null top.options).where}: ${text}";

  # A set has no order, so the actions take that of their lines.
  written = lib.foldl' (all: module: all // module.actions or { }) { } top.written;
  position = name: builtins.unsafeGetAttrPos name written;
  line = name: (position name).line or 0;
  column = name: (position name).column or 0;
  actions = map (name: {
    inherit name;
    inherit (config.actions.${name}) after;
    place = if position name == null then null else "${__shown (position name).file}:${toString (line name)}";
    run = let inherit (config.actions.${name}) run; in import ../base/crlf.nix (if lib.isPath run then builtins.readFile run else "${run}");
  }) (lib.sort (a: b: [ (line a) (column a) ] < [ (line b) (column b) ]) (lib.attrNames config.actions));

  tool = import ./tools.nix { inherit lib pkgs config; };
  downloads = import ./downloads.nix { inherit lib pkgs problem; inherit (config) downloads; };
  hasDownloads = config.downloads != { };
  forms = lib.filter lib.id [ (actions != [ ]) (config.puppet.manifest != null) (config.ansible.playbook != null) ];

  script = {
    inherit actions;
    inherit (config) timeout reuseMachine;
    tool = tool.description or null;
    ignore = with config.ignore; {
      file = files; unit = units; process = processes; port = ports; mount = mounts;
      route = routes; rule = rules; interface = interfaces; address = addresses; neighbour = neighbours;
      inherit firewall traffic ipc;
      sysctl = sysctls; module = modules; device = devices;
    };
    ignoreDefaults = config.ignore.defaults;
  };

  network = pkgs.runTest {
    # What the script mentions is installed.
    testScript = import ../test/store-paths.nix lib (builtins.toJSON script);
    defaults = { config, ... }: {
      virtualisation.backend = lib.mkOverride 1400 (__backend (if config.systemd.enable && !__hostHasContainers null then "qemu" else "container"));
    };
    nodes = lib.optionalAttrs hasDownloads { downloads = downloads.server; } // {
      machine.imports = map (it: it.value) config.machine ++ lib.optional hasDownloads downloads.client ++ [
        {
          environment.systemPackages = tool.packages or [ ];
          environment.variables.DEBIAN_FRONTEND = lib.mkDefault "noninteractive";
        }
      ];
    };
  };

  # These are what the command line may say.
  withFlags =
    flags:
    let
      testName = if config.name == null then flags.name else config.name;
      needsMachine = tool != null || !flags.planOnly;
      text = builtins.toJSON (script // { inherit (flags) planOnly; pairwise = config.pairwise || flags.pairwise; });
    in
    debian.builtin "converge" (
      {
        inherit testName;
        name = lib.sanitizeDerivationName "converge-${testName}";
        script = if needsMachine then text else builtins.unsafeDiscardStringContext text;
        harness = __harness null;
      }
      // lib.optionalAttrs needsMachine { inherit (network) machines qemu bootImage globalTimeout accelerator containerHost; }
    );
in
if lib.length forms != 1 then
  throw "${lib.locate (lib.head (lib.attrNames (lib.last top.written) ++ [ "" ])) (lib.last top.written) "the spec"}: the spec needs one of `actions`, `puppet.manifest` and `ansible.playbook`, and has ${toString (lib.length forms)}"
else
  withFlags { name = "converge"; planOnly = false; pairwise = false; } // { inherit withFlags; inherit (network) nodes; }
