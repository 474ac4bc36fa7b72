# Declares the options at the top level of a spec, the Nix file that describes a test. The options
# of each machine are in ../machine.
{ lib, ... }:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    listOption
    nullableOption
    option
    requiredOption
    submoduleOf
    withDefaultText
    ;

  function = types.raw // {
    description = "a function";
    check = lib.isFunction;
  };
  packages = types.listOf types.package;
  step = types.oneOf [
    types.str
    types.path
    function
  ];
  composeProject = submoduleOf {
    files = requiredOption (types.addCheck (types.listOf types.path) (files: files != [ ])) "The Compose files. Each file overrides the files before it, as with `docker compose -f A -f B`.";
    profiles = listOption types.str "The Compose profiles to enable.";
    environment = attrsOption types.str "Values for the variables in the Compose files. They take precedence over the host's environment and over `.env`.";
    findOverride = boolOption false "Whether to read the override file beside the first file too." // {
      internal = true;
    };
  };
  composeFile = file: {
    files = [ file ];
    findOverride = true;
  };
  case = submoduleOf {
    steps = requiredOption (types.coercedTo step lib.toList (
      types.listOf step
    )) "The pieces of Python that the case runs, in order. Each step has any form that `testScript` takes. If several cases begin with the same steps, those steps run only once.";
    timeout = nullableOption types.ints.positive "The number of seconds that all steps of the case may take together.";
  };
in
{
  options = {
    name = option types.str "test" "The name of the test in reports.";
    nodes = attrsOption types.moduleDefinitions "The machines of the test, by name. Each value is a module, as in NixOS, that sets the machine's options.";
    compose = nullableOption (types.coercedTo types.path composeFile composeProject) "A [Compose file](../guides/compose.md), each of whose services becomes a machine of the same name. With a single path, an override file such as `compose.override.yaml` is read too.";
    defaults = option types.moduleDefinitions { } "A module that is added to every machine in `nodes`.";
    testScript = nullableOption step "The [test script](../guides/scripts.md): a string of Python, a Python file, or a function from `{ nodes, ... }` to either. If the spec has neither `testScript` nor `cases`, `store vm` opens a Python prompt instead.";
    cases =
      attrsOption (types.coercedTo (types.either step (types.listOf step)) (steps: { inherit steps; }) case)
        "The test's [cases](../guides/cases.md), by name. A case is a scenario that starts from the state in which `testScript` left the machines. Its value is one step (a piece of Python, in any form that `testScript` takes), a list of steps, or a set with `steps` and `timeout`.";
    globalTimeout = option types.ints.positive 3600 "The number of seconds after which the whole test fails.";
    cache = boolOption true "Whether a pass is cached, so that the test does not run again until its inputs change.";
    enableOCR = boolOption false "Whether the test script can read text from a machine's screen, with optical character recognition.";
    enableProbes = withDefaultText "True if the test script contains `suspend`, and calls `probe`, `backtrace` or `force_return`" (
      nullableOption types.bool "Whether the test script can use [probes](../guides/watches.md#probes), which evaluate expressions in a process that the script has suspended. Probes need gdb, so enabling them adds gdb to the packages that the test downloads."
    );
    extraPythonPackages = withDefaultText "`[ ]`" (
      option (types.coercedTo packages lib.const (types.functionTo packages)) [ ]
        "Python packages that the test script can import. The value is a list, or a function such as `p: [ p.requests ]`, in which `p.NAME` is `pkgs.python3-NAME`."
    );
    skipLint = boolOption false "Whether to skip checking the test script for unknown names. That check runs before any machine boots.";
    skipTypeCheck = boolOption false "Another name for `skipLint`, for compatibility with NixOS tests.";
    repositories = listOption types.raw "Additional [apt repositories](../guides/packages.md#further-repositories). Their packages are added to `pkgs`.";
    variants =
      option (types.lazyAttrsOf types.raw) { }
        "Packages to build in another way, such as with coverage counters or a sanitizer. Each attribute is the name of a [variant](../guides/variants.md), and lists the names of the packages to build that way, as in `coverage = [ \"libfoo\" ]`.";
    replacements =
      option (types.lazyAttrsOf types.raw) { }
        "For each package name, the package that [replaces](../guides/variants.md#replacing-a-package) it everywhere in the test.";
    meta =
      option (types.lazyAttrsOf types.raw) { }
        "Any information about the test, such as its maintainers. It has no effect on the result.";
  };
}
