# The root file system in which `store suite` compiles a C program and runs it on the inputs of a
# test suite. It is Debian's base system, plus the packages that `debian.group` names.
let
  debian = import ./pkgs/debian.nix;
in
debian.root "suite-root" "${debian.group "suite" [
  "gcc-multilib"
  "libc6-dev"
]}"
