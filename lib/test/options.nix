# What a spec may say.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../machine/common.nix) derived flag list option optional record required set;

  function = types.raw // { description = "a function"; check = lib.isFunction; };
  packages = types.listOf types.package;
  step = types.oneOf [ types.str types.path function ];
  case = record {
    steps = required (types.coercedTo step lib.toList (types.listOf step)) "Each is written as `testScript` is.";
    timeout = optional types.ints.positive "Seconds that its steps may take together.";
  };
in
{
  options = {
    name = option types.str "test" "The name of the test, in reports.";
    nodes = set types.moduleDefinitions "The machines, each as a module.";
    defaults = option types.moduleDefinitions { } "A module for every node.";
    testScript = optional step "The [script](scripts.md): Python, a file of it, or a function from `{ nodes, ... }` to either. Without one, `store vm` gives a prompt.";
    cases = set (types.coercedTo (types.either step (types.listOf step)) (steps: { inherit steps; }) case) "[Cases](cases.md) that each start where `testScript` has ended: a step, a list of steps, or a set.";
    globalTimeout = option types.ints.positive 3600 "Seconds after which the test fails.";
    cache = flag true "Whether a pass is remembered.";
    enableOCR = flag false "Whether the script can read screens.";
    enableProbes = derived "Whether the script shows that it does" (optional types.bool "Whether the script can [probe](watches.md#probes) a process, which takes gdb.");
    extraPythonPackages = derived "`[ ]`" (
      option (types.coercedTo packages lib.const (types.functionTo packages)) [ ] "Packages for the script, or a function such as `p: [ p.requests ]`, in which `p.NAME` is `pkgs.python3-NAME`."
    );
    skipLint = flag false "Whether to run a script in which unknown names are found.";
    skipTypeCheck = flag false "The same.";
    repositories = list types.raw "Further [apt repositories](packages.md#further-repositories), whose packages join `pkgs`.";
    variants = option (types.lazyAttrsOf types.raw) { } "The names of the packages that get each [variant](variants.md), such as `coverage = [ \"libfoo\" ]`.";
    replacements = option (types.lazyAttrsOf types.raw) { } "What [takes the place](variants.md#replacing-a-package) of each named package.";
    meta = option (types.lazyAttrsOf types.raw) { } "Anything about the test. It changes no result.";
  };
}
