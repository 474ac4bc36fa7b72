# Options for a machine's kernel, and for the scripts that run before any service starts.
{
  config,
  lib,
  pkgs,
  ...
}:
let
  inherit (lib) types;
  inherit (import ../modules/option-helpers.nix)
    attrsOption
    boolOption
    formatSetting
    linesOption
    listOption
    option
    requiredOption
    setting
    submoduleOf
    withDefaultText
    ;

  # A kernel set is recognised by its function `modulesWith`; see ../pkgs/linux.nix.
  kernelSet = types.raw // {
    description = "a set such as pkgs.linuxPackages";
    check = value: value ? modulesWith;
  };
  kernelSetOrPackage = types.coercedTo types.package pkgs.linuxPackagesFor kernelSet;
  # If `graphics` is null, ../test/manifest.nix decides later whether the machine has a screen and needs
  # the generic kernel.
  defaultKernel =
    if config.virtualisation.graphics == true then pkgs.linuxPackages_generic else pkgs.linuxPackages;
  bootScript = submoduleOf {
    text = requiredOption types.lines "The bash commands to run.";
    once = boolOption false "Whether the script runs only at the machine's first boot.";
  };
  sysctls = lib.filterAttrs (_: value: value != null) config.boot.kernel.sysctl;
in
{
  options.boot = {
    kernelPackages =
      withDefaultText "`pkgs.linuxPackages`, or `pkgs.linuxPackages_generic` on a machine with a screen"
        (
          option kernelSetOrPackage defaultKernel
            "The [kernel](../guides/machines.md#kernels-and-modules) that the machine boots. The default depends on `virtualisation.graphics`, which gives the machine a screen."
        );
    kernelParams = listOption types.str "Additional parameters for the kernel's command line.";
    kernelModules = listOption types.str "Kernel modules to load at boot. Other modules are loaded on demand.";
    extraModulePackages = listOption types.package "Packages that contain additional kernel modules, such as your own.";
    extraModprobeConfig = linesOption "Lines of configuration for kernel modules, in the format of modprobe.d(5).";
    kernel.sysctl = attrsOption (types.nullOr setting) "Kernel parameters to set with sysctl at boot, such as `\"net.ipv4.ip_forward\" = 1`.";
    postBootCommands = linesOption "Bash commands that run at every boot, before any of the machine's `jobs` or systemd units starts.";
    scripts =
      attrsOption bootScript "Scripts that other modules run before any job or unit starts. Each is named after the option that needs it, and they run in the order of their names."
      // {
        internal = true;
      };
  };

  config = {
    # The "~" sorts the user's commands after all other boot scripts.
    boot.scripts."~boot.postBootCommands" = lib.mkIf (config.boot.postBootCommands != "") {
      text = config.boot.postBootCommands;
    };
    # Without systemd there is no journal, so the kernel has to print all its messages on the console.
    boot.kernel.sysctl."kernel.printk" = lib.mkIf (
      !config.systemd.enable && config.virtualisation.backend == "qemu"
    ) (lib.mkDefault 7);
    environment.etc = {
      "modprobe.d/store.conf" = lib.mkIf (config.boot.extraModprobeConfig != "") {
        text = "${config.boot.extraModprobeConfig}\n";
      };
      # The agent (the program that `store` runs in each machine to set it up) sets these values
      # before systemd starts. zz-store.conf keeps systemd from overwriting them with the values from
      # a package.
      "sysctl.d/zz-store.conf" = lib.mkIf (sysctls != { }) {
        text = lib.concatLines (lib.mapAttrsToList (name: value: "${name} = ${formatSetting "1" "0" value}") sysctls);
      };
    };
  };
}
