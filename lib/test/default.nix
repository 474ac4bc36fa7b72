# `pkgs.runTest`: from a spec to the derivation whose output is the test's report.
{
  lib,
  pkgs,
  debian,
  # What that `pkgs` was made with.
  settings,
}@scope:
spec:
let
  own = lib.filterAttrs (_: it: it != [ ] && it != { }) { inherit (config) repositories variants replacements; };
  pkgs = if own == { } then scope.pkgs else import ../pkgs (settings // own // lib.optionalAttrs (own ? variants) { origin = top.options.variants.where; });

  top = lib.evalModules {
    modules = [ ./options.nix ];
    definitions = [ { where = "the spec"; value = spec; } ];
    specialArgs = { inherit pkgs; };
    hint = _: "\nhint: a machine's options belong in nodes.NAME, or in defaults";
  };
  config = top.unchecked;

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
          hint =
            path:
            if lib.elem (lib.elemAt path 2) [ "services" "programs" ] then
              "\nhint: for any other, name Debian's package in environment.systemPackages; its service then starts, and environment.etc configures it"
            else
              "\nhint: docs/reference/options.md lists them all";
        }
      );
  evaluated = lib.listToAttrs (lib.imap1 evaluate (lib.attrNames config.nodes));
  # Older NixOS tests write `nodes.NAME.config`.
  nodes = lib.mapAttrs (_: node: node.unchecked // { config = node.unchecked; }) evaluated;

  script = import ./script.nix { inherit lib pkgs debian config nodes; inherit (top.options.cases) where; };

  # `key` gives what no two nodes may share.
  distinct =
    what: key:
    let
      groups = lib.attrValues (builtins.groupBy key (lib.attrNames nodes));
      clash = lib.concatLists (lib.filter (group: lib.length group > 1) groups);
    in
    clash == [ ] || throw "${whereIs (lib.elemAt clash 1)}: the nodes ${lib.head clash} and ${lib.elemAt clash 1} have the same ${what}";

  # `harness` changes with the code that runs tests, so a new release reruns them.
  harness = __harness null;
  bootImage = kernel: debian.builtin "boot-image" { name = "boot-image"; inherit harness; kernel = kernel.files; };

  # Most machines have the usual kernel, and share this.
  kernelParts = kernel: extra: { inherit (kernel) files; bootImage = bootImage kernel; modules = kernel.modulesWith extra; };
  usual = kernelParts pkgs.linuxPackages [ ];

  isGuest = name: evaluated.${name}.config.virtualisation.backend == "qemu";
  hasGuest = lib.any isGuest (lib.attrNames nodes);

  substitutes = pkgs.__substitutesFor (toString (map (machine: machine.mentions) machines));
  machines = lib.mapAttrsToList (
    name: node:
    import ./manifest.nix {
      inherit lib pkgs debian name substitutes;
      inherit (node) config options;
      where = whereIs name;
      scriptInputs = script.inputs;
      screenCalls = if isGuest name then script.screenCalls true name else script.surelyScreenCalls (!hasGuest) name;
      hardwareCalls = script.hardwareCalls (!hasGuest) name;
      kernelCalls = script.kernelCalls name;
      isLinted = script.options.lint;
      kernelParts = kernel: extra: if extra == [ ] && kernel.kernel == pkgs.linuxPackages.kernel then usual else kernelParts kernel extra;
    }
  ) evaluated;

  test =
    interactive:
    debian.builtin "vm-test" {
      name = lib.sanitizeDerivationName "vm-test-${config.name}";
      testName = config.name;
      testScript = script.text;
      cases = builtins.toJSON script.cases;
      scriptOptions = builtins.toJSON script.options;
      inherit harness interactive;
      inherit (config) globalTimeout;
      cache = config.cache && !interactive;
      # These two only put into the cache key what the test takes from outside the store.
      accelerator = lib.optionalString hasGuest (__accelerator null);
      containerHost = lib.optionalString (!lib.all isGuest (lib.attrNames nodes)) (__containerHost null);
      # For the trial of KVM.
      bootImage = lib.optionalString hasGuest usual.bootImage;
      machines = builtins.toJSON (map (machine: machine.manifest) machines);
      python = debian.root "python-root" script.packages;
      qemu = lib.optionalString hasGuest (debian.tree { name = "qemu"; packages = [ "e2fsprogs" "qemu-system-x86" ]; });
    };
in
assert builtins.seq top.config true;
assert distinct "nodeNumber" (name: toString evaluated.${name}.config.virtualisation.nodeNumber);
assert distinct "name in Python" (lib.replaceStrings [ "-" ] [ "_" ]);
test false
// {
  inherit nodes;
  inherit (config) meta;
  driverInteractive = test true;
  hasScript = script.options.exists;
  caseNames = lib.attrNames config.cases;
  inherit (script) caseFiles;
  casesAt = lib.findFirst (module: module ? cases) { } top.written;
  scriptFile = script.file;
  # The set in which `testScript` is written.
  scriptAt = lib.findFirst (module: module ? testScript) { } top.written;
}
