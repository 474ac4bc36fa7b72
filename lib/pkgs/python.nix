# `pkgs.pythonEnv`, which creates a virtual environment of Debian's Python from pip requirements.
# The project's lock file, `store.lock`, pins each package to one wheel or source archive.
{
  lib,
  debian,
  runCommand,
  runCommandCC,
}:
{
  requirements,
  name ? "python-env",
  # Libraries that the Python packages need at run time.
  buildInputs ? [ ],
  # Tools that are needed to build the Python packages that have no wheel.
  nativeBuildInputs ? [ ],
}:
let
  # The unpacked files of pip and its dependencies.
  pip = debian.tree {
    name = "pip";
    packages = "python3-pip";
  };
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
  linkCommand = pinned: "ln -s ${download pinned} files/${lib.escapeShellArg pinned.file}";

  inputs = { compiles }: with debian.packages;
    {
      # Wheels may assume that the C++ standard library is installed.
      buildInputs = [
        python3
        debian.packages."libstdc++6"
      ]
      ++ buildInputs;
      nativeBuildInputs = [
        python3-pip
      ]
      ++ lib.optionals compiles [
        python3-dev
        python3-setuptools
        python3-wheel
      ]
      ++ nativeBuildInputs;
    };

  # To find a source archive's dependencies, pip has to run the archive's build code. This derivation
  # runs that code in a sandbox, with the same packages as the later build.
  metadataOf =
    pinned:
    runCommandCC "metadata-of-${pinned.name}" (inputs { compiles = true; }) ''
      mkdir files
      ${linkCommand pinned}
      /usr/bin/python3 -B -m pip install --dry-run --report "$out" --no-index --no-deps --no-build-isolation \
        --ignore-installed --ignore-requires-python --no-cache-dir files/* || {
        echo "hint: if it needs a further tool or library, name that in pythonEnv's nativeBuildInputs or buildInputs"
        exit 1
      }
    '';

  # The pinned files, each as `{ name, file, sha256 }`: its name in the store, its file name and its
  # hash. The builtin `__pythonFiles` reads them from `store.lock`, or else resolves the requirements.
  files =
    if
      lib.isList requirements
      || (lib.isPath requirements || lib.hasPrefix "/" requirements) && builtins.pathExists requirements
    then
      __pythonFiles requirements pip.drvPath (pinned: (metadataOf pinned).drvPath)
    else if lib.isPath requirements then
      throw "pythonEnv: there is no ${toString requirements}"
    else
      throw "pythonEnv: requirements is a file, such as ./requirements.txt, or a list of its lines";
  compiles = !lib.all (pinned: lib.hasSuffix ".whl" pinned.file) files;
in
(if compiles then runCommandCC else runCommand) name (inputs { inherit compiles; }) ''
  mkdir -p files "$out/bin"
  ${lib.concatLines (map linkCommand files)}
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
