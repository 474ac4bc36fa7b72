# Programs that were instrumented outside the store.
{ config, lib, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) list optional record required;

  object = record {
    path = required types.path "The program. For gcc, the folder that has its `.gcno` files.";
    src = optional types.path "The folder of its sources. By default, the spec's repository.";
  };

  folder = "/dev/shm/.store/exits";
  variables = {
    GCOV_PREFIX = folder;
    GOCOVERDIR = folder;
    LLVM_PROFILE_FILE = "${folder}/%p.profraw";
  };
  settings = lib.concatLines (lib.mapAttrsToList (name: value: "DefaultEnvironment=${name}=${lib.replaceStrings [ "%" ] [ "%%" ] value}") variables);
in
{
  options.coverage.objects = list (types.coercedTo types.path (path: { inherit path; }) object) "Programs that were [instrumented elsewhere](coverage.md#programs-built-elsewhere).";

  config.environment = lib.mkIf (config.coverage.objects != [ ]) {
    variables = lib.mapAttrs (_: lib.mkDefault) variables;
    etc."systemd/system.conf.d/coverage.conf" = lib.mkIf config.systemd.enable { text = "[Manager]\n${settings}"; };
  };
}
