# Measures the coverage of the Linux kernel and of a program in one report. The example builds
# Debian's kernel source with gcov, which takes about ten minutes on two cores.
# Run it with `store vm examples/kernel-coverage`.
{ pkgs, ... }:
let
  linux = pkgs.callPackage ./linux.nix { };
  pipes = pkgs.runCommandCC "pipes" { } "mkdir -p $out/bin; cc -o $out/bin/pipes ${./pipes.c}";
in
{
  name = "kernel-coverage";
  variants.coverage = [ "linux" "pipes" ];

  nodes.machine = {
    systemd.enable = false;
    boot.kernelPackages = linux;
    environment.systemPackages = [ pipes ];
  };

  testScript = "machine.start()";
  cases.copy = ''machine.succeed("pipes copy")'';
  cases.resize = ''machine.succeed("pipes resize")'';
}
