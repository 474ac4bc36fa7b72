# What a spec may say.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../machine/common.nix) derived flag list option optional set;

  function = types.raw // { description = "a function"; check = lib.isFunction; };
  packages = types.listOf types.package;
in
{
  options = {
    name = option types.str "test" "The name of the test, in reports.";
    nodes = set types.moduleDefinitions "The machines, each as a module.";
    defaults = option types.moduleDefinitions { } "A module for every node.";
    testScript = optional (types.oneOf [ types.str types.path function ]) "The [script](scripts.md): Python, a file of it, or a function from `{ nodes, ... }` to either. Without one, `store vm` gives a prompt.";
    globalTimeout = option types.ints.positive 3600 "Seconds after which the test fails.";
    cache = flag true "Whether a pass is remembered.";
    enableOCR = flag false "Whether the script can read screens.";
    extraPythonPackages = derived "`[ ]`" (
      option (types.coercedTo packages lib.const (types.functionTo packages)) [ ] "Packages for the script, or a function such as `p: [ p.requests ]`, in which `p.NAME` is `pkgs.python3-NAME`."
    );
    skipLint = flag false "Whether to run a script in which unknown names are found.";
    skipTypeCheck = flag false "The same.";
    repositories = list types.raw "Further [apt repositories](packages.md#further-repositories), whose packages join `pkgs`.";
    meta = option (types.lazyAttrsOf types.raw) { } "Anything about the test. It changes no result.";
  };
}
