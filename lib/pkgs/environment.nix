# Prepares the environment in which `store run` runs a command. Takes a list of packages, and returns
# two derivations. The first is a file with a line NAME=VALUE for each search path that a build with
# those packages would have. The second is a root file system with their Debian dependencies.
packages:
let
  debian = import ./debian.nix;
  pkgs = import ../. { };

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
