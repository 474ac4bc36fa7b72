# `pkgs.pythonEnv`: Debian's Python, with the packages that the lock has for some requirements.
{ lib, debian, runCommand, runCommandCC }:
{
  requirements,
  name ? "python-env",
  # What the packages need to run, and what those that have no wheel need to be built.
  buildInputs ? [ ],
  nativeBuildInputs ? [ ],
}:
let
  pip = debian.tree { name = "pip"; packages = "python3-pip"; };
  download =
    pinned:
    derivation {
      inherit (pinned) name file;
      inherit pip;
      system = "builtin";
      builder = "builtin:python-download";
      outputHash = pinned.sha256;
      outputHashAlgo = "sha256";
    };
  place = pinned: "ln -s ${download pinned} files/${lib.escapeShellArg pinned.file}";

  inputs = compiles: with debian.packages; {
    # Wheels may count on the C++ library.
    buildInputs = [ python3 debian.packages."libstdc++6" ] ++ buildInputs;
    nativeBuildInputs = [ python3-pip ] ++ lib.optionals compiles [ python3-dev python3-setuptools python3-wheel ] ++ nativeBuildInputs;
  };

  # Only its own build code can say what a source archive requires. That code runs in a sandbox with
  # the same packages as the later build.
  inspect =
    pinned:
    runCommandCC "metadata-of-${pinned.name}" (inputs true) ''
      mkdir files
      ${place pinned}
      /usr/bin/python3 -B -m pip install --dry-run --report "$out" --no-index --no-deps --no-build-isolation \
        --ignore-installed --ignore-requires-python --no-cache-dir files/* || {
        echo "hint: if it needs a further tool or library, name that in pythonEnv's nativeBuildInputs or buildInputs"
        exit 1
      }
    '';

  files =
    if lib.isList requirements || (lib.isPath requirements || lib.hasPrefix "/" requirements) && builtins.pathExists requirements then
      __pythonFiles requirements pip.drvPath (pinned: (inspect pinned).drvPath)
    else if lib.isPath requirements then
      throw "pythonEnv: there is no ${toString requirements}"
    else
      throw "pythonEnv: requirements is a file, such as ./requirements.txt, or a list of its lines";
  compiles = !lib.all (pinned: lib.hasSuffix ".whl" pinned.file) files;
in
(if compiles then runCommandCC else runCommand) name (inputs compiles)
  ''
    mkdir -p files "$out/bin"
    ${lib.concatLines (map place files)}
    printf 'home = /usr/bin\ninclude-system-site-packages = true\n' >"$out/pyvenv.cfg"
    # Python finds its environment by the name that it is called by, which a link to this would change.
    printf '#!/bin/bash\nexec -a %s /usr/bin/python3 "$@"\n' "$out/bin/python3" >"$out/bin/python3"
    chmod +x "$out/bin/python3"
    ln -s python3 "$out/bin/python"
    ${lib.optionalString (files != [ ]) ''
      "$out/bin/python3" -B -m pip install --no-index --no-deps --no-build-isolation --no-compile \
        --ignore-installed --no-cache-dir --no-warn-script-location files/*
      # Some packages hold files that are not meant to compile.
      "$out/bin/python3" -m compileall -qq -j0 --invalidation-mode unchecked-hash "$out/lib" || true
    ''}
  ''
