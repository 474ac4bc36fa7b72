# The kernel, and what is done before the init starts anything.
{ config, lib, pkgs, ... }:
let
  inherit (lib) types;
  inherit (import ./common.nix) derived flag list option record required set setting text;

  isKernelSet = types.raw // { description = "a set such as pkgs.linuxPackages"; check = it: it ? modulesWith; };
  kernel = types.coercedTo types.package pkgs.linuxPackagesFor isKernelSet;
  default = if config.virtualisation.graphics == true then pkgs.linuxPackages_generic else pkgs.linuxPackages;
  sysctl = lib.filterAttrs (_: value: value != null) config.boot.kernel.sysctl;
in
{
  options.boot = {
    kernelPackages = derived "`pkgs.linuxPackages`; with graphics, `pkgs.linuxPackages_generic`" (
      option kernel default "The [kernel](machines.md#kernels-and-modules)."
    );
    kernelParams = list types.str "Further words for the kernel's command line.";
    kernelModules = list types.str "Modules to load at the start. Others are loaded on demand.";
    extraModulePackages = list types.package "Packages with modules of your own.";
    extraModprobeConfig = option types.lines "" "Lines for modprobe.d(5).";
    kernel.sysctl = set (types.nullOr setting) "Settings of the kernel, such as `\"net.ipv4.ip_forward\" = 1`.";
    postBootCommands = option types.lines "" "Bash that runs at every boot, before any job or unit.";
    scripts = set (record {
      text = required types.lines "Bash.";
      once = flag false "Whether it runs at the first boot alone.";
    }) "What an option has done before any job or unit starts, by the option's name." // { internal = true; };
  };

  config = {
    boot.scripts."~boot.postBootCommands" = lib.mkIf (config.boot.postBootCommands != "") { text = config.boot.postBootCommands; };
    # Without a journal, the console is where the kernel's messages are seen.
    boot.kernel.sysctl."kernel.printk" = lib.mkIf (!config.systemd.enable && config.virtualisation.backend == "qemu") (lib.mkDefault 7);
    environment.etc = {
      "modprobe.d/store.conf" = lib.mkIf (config.boot.extraModprobeConfig != "") { text = "${config.boot.extraModprobeConfig}\n"; };
      # So that systemd does not put a package's setting over ours.
      "sysctl.d/zz-store.conf" = lib.mkIf (sysctl != { }) {
        text = lib.concatLines (lib.mapAttrsToList (name: value: "${name} = ${text "1" "0" value}") sysctl);
      };
    };
  };
}
