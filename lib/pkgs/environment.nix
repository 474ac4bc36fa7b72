# Prepares the environment in which `store run` runs a command. Takes a list of packages, and returns
# two derivations. The first is a file with a line NAME=VALUE for each search path that a build with
# those packages would have. The second is a root file system with their Debian dependencies.
packages:
let
  debian = import ./debian.nix;
  pkgs = import ../. { };

  # `__substitutesFor` returns the rebuilt packages that take the place of Debian dependencies for which
  # the user has selected a variant (such as `asan`) or a replacement. The scripts in setup/ define
  # `_searchPaths`, the names of the variables, and `_wrappers`, the directory of the compiler wrappers.
  # The file's last line makes it refer to every package, so that `debian.root` finds them in its closure.
  variables =
    pkgs.runCommand "environment" { nativeBuildInputs = packages ++ pkgs.__substitutesFor (toString packages); }
      ''
        PATH=''${PATH/"$_wrappers:"/}
        for name in "''${_searchPaths[@]}"; do
          if [ -n "''${!name-}" ]; then echo "$name=''${!name}"; fi
        done >"$out"
        # The file has to refer to them all.
        echo "# $nativeBuildInputs" >>"$out"
      '';
in
[
  variables
  (debian.root "environment-root" "${variables}")
]
