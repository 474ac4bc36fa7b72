# The option `coverage.objects`, which collects coverage from programs that were instrumented by a
# build outside `store`. The spec is the Nix file that describes the test.
{ config, lib, ... }:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    listOption
    nullableOption
    requiredOption
    submoduleOf
    ;

  object = submoduleOf {
    path = requiredOption types.path "The instrumented program. For a program that gcc compiled, this is the directory that holds its `.gcno` files.";
    src = nullableOption types.path "The directory that holds the program's source files. The default is the repository that contains the spec.";
  };

  # These variables make programs from gcc, Go and LLVM write their counters into the directory from
  # which the agent (the program that `store` runs in each machine) collects them.
  counterDirectory = "/dev/shm/.store/exits";
  variables = {
    GCOV_PREFIX = counterDirectory;
    GOCOVERDIR = counterDirectory;
    LLVM_PROFILE_FILE = "${counterDirectory}/%p.profraw";
  };
  systemdDefaults = lib.concatLines (
    lib.mapAttrsToList (
      name: value: "DefaultEnvironment=${name}=${lib.replaceStrings [ "%" ] [ "%%" ] value}"
    ) variables
  );
in
{
  options.coverage.objects =
    listOption (types.coercedTo types.path (path: { inherit path; }) object)
      "Programs that were [instrumented for coverage outside the store](../guides/coverage.md#programs-built-elsewhere), and whose coverage the test collects.";

  config.environment = lib.mkIf (config.coverage.objects != [ ]) {
    variables = lib.mapAttrs (_: lib.mkDefault) variables;
    etc."systemd/system.conf.d/coverage.conf" = lib.mkIf config.systemd.enable {
      text = "[Manager]\n${systemdDefaults}";
    };
  };
}
