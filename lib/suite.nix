# The root file system in which `store suite` compiles a C program and runs its tests.
let
  debian = import ./pkgs/debian.nix;
in
debian.root "suite-root" "${debian.group "suite" [
  "gcc-multilib"
  "libc6-dev"
]}"
