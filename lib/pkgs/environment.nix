# What `store run` needs for a list of packages: `variables`, a file with a line NAME=VALUE for each
# search path that a build with them would have, and the `root` that they ask for.
packages:
let
  debian = import ./debian.nix;
  pkgs = import ../. { };

  variables = pkgs.runCommand "environment" { nativeBuildInputs = packages ++ pkgs.__substitutesFor (toString packages); } ''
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
