# Every set of Debian packages that the tests use. They run offline, so nothing else can be had.
{ pkgs, ... }:
let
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
  ((import <store/pkgs/debian.nix>).tree { name = "nix"; packages = "nix-bin"; })
  ((import <store/pkgs/debian.nix>).tree { name = "pip"; packages = "python3-pip"; })
  (runTest { nodes.machine = { systemd.enable = false; environment.systemPackages = [ (pythonEnv { requirements = [ ]; }) ]; }; testScript = ""; })
  (rootWith [ (pythonEnv { requirements = [ ]; }) ])
  (runTest { nodes.machine.systemd.enable = false; testScript = ""; })
]
