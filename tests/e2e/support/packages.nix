# The sets of Debian packages that are installed into the shared store before any test runs. The tests
# run offline, so a test that needs another set has to download it first, with `Project::fetch`.
{ pkgs, ... }:
let
  # Makes `store` install a root file system that has `packages`.
  rootWith = packages: pkgs.runCommand "root" { nativeBuildInputs = packages; } "touch $out";
in
with pkgs;
[
  (mkDerivation { name = "compiler"; buildInputs = [ zlib1g-dev ]; buildCommand = "touch $out"; })
  (mkDerivation {
    name = "build-systems";
    nativeBuildInputs = [ autoconf automake cargo cmake libtool meson pkgconf unzip zlib1g-dev zstd ];
    buildCommand = "touch $out";
  })
  (import <store/suite.nix>)
  (rootWith [ curl ])
  (rootWith [ hello ])
  (rootWith [ zlib1g-dev ])
  (rootWith [ python3 passwd fping ])
  (rootWith [ postgresql ])
  ((import <store/pkgs/debian.nix>).tree { name = "busybox"; packages = "busybox-static"; })
  ((import <store/pkgs/debian.nix>).tree { name = "nix"; packages = "nix-bin"; })
  ((import <store/pkgs/debian.nix>).tree { name = "apparmor"; packages = "apparmor"; })
  ((import <store/pkgs/debian.nix>).tree { name = "squid"; packages = "squid"; })
  ((import <store/pkgs/debian.nix>).tree { name = "image-programs"; packages = "docker-registry skopeo umoci"; })
  ((import <store/pkgs/debian.nix>).tree { name = "pip"; packages = "python3-pip"; })
  (runTest { nodes.machine = { systemd.enable = false; environment.systemPackages = [ (pythonEnv { requirements = [ ]; }) ]; }; testScript = ""; })
  (rootWith [ (pythonEnv { requirements = [ ]; }) ])
  (runTest { nodes.machine.systemd.enable = false; testScript = ""; })
]
