# The root in which `store suite` compiles and runs.
let
  debian = import ./pkgs/debian.nix;
in
debian.root "suite-root" "${debian.group "suite" [ "gcc-multilib" "libc6-dev" ]}"
