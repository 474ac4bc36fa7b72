# Creates a virtual environment of Debian's Python from pip requirements, for `pkgs.pythonEnv`.
# The lock file `store.lock` pins each package to one wheel or source archive.
{
  lib,
  debian,
  runCommand,
  runCommandCC,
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

  # Wheels may assume that the C++ standard library is installed.
  runtime = [ debian.packages.python3 debian.packages."libstdc++6" ];
  compilingTools = with debian.packages; [ python3-dev python3-setuptools python3-wheel ];
  inputsOf = arguments: { compiles }: {
    buildInputs = runtime ++ arguments.buildInputs or [ ];
    nativeBuildInputs = [ debian.packages.python3-pip ] ++ lib.optionals compiles compilingTools ++ arguments.nativeBuildInputs or [ ];
  };

  # To find a source archive's dependencies, pip has to run the archive's build code. This derivation
  # runs that code in a sandbox, with the same packages as the later build.
  metadataOf =
    arguments: pinned:
    runCommandCC "metadata-of-${pinned.name}" (inputsOf arguments { compiles = true; }) ''
      mkdir files
      ${linkCommand pinned}
      /usr/bin/python3 -B -m pip install --dry-run --report "$out" --no-index --no-deps --no-build-isolation \
        --ignore-installed --ignore-requires-python --no-cache-dir files/* || {
        echo "hint: if it needs a further tool or library, name that in pythonEnv's nativeBuildInputs or buildInputs"
        exit 1
      }
    '';

  # Returns the pinned files, each as `{ name, file, sha256 }`: its name in the store, its file name and its
  # hash. The builtin `__pythonFiles` reads them from `store.lock`, or else resolves the requirements.
  pinnedFiles =
    { requirements, ... }@arguments:
    if
      lib.isList requirements
      || (lib.isPath requirements || lib.hasPrefix "/" requirements) && builtins.pathExists requirements
    then
      __pythonFiles requirements pip.drvPath (pinned: (metadataOf arguments pinned).drvPath)
    else if lib.isPath requirements then
      throw "pythonEnv: there is no ${toString requirements}"
    else
      throw "pythonEnv: requirements is a file, such as ./requirements.txt, or a list of its lines";
in
{
  inherit compilingTools runtime;

  # Takes the same arguments as `fromRequirements`. Returns bash commands that link the pinned files into the
  # directory `files`.
  linkFiles = arguments: lib.concatLines ([ "mkdir files" ] ++ map linkCommand (pinnedFiles arguments));

  fromRequirements =
    {
      requirements,
      name ? "python-env",
      # Libraries that the Python packages need at run time.
      buildInputs ? [ ],
      # Tools that are needed to build the Python packages that have no wheel.
      nativeBuildInputs ? [ ],
    }@arguments:
    let
      files = pinnedFiles arguments;
      compiles = !lib.all (pinned: lib.hasSuffix ".whl" pinned.file) files;
    in
    (if compiles then runCommandCC else runCommand) name (inputsOf arguments { inherit compiles; }) ''
      mkdir files
      ${lib.concatLines (map linkCommand files)}
      ${builtins.readFile ./python-environment.sh}
      _createEnvironment /usr/bin/python3
      _installIntoEnvironment files/*
    '';
}
