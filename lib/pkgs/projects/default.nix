# Builds Cargo, npm, Go and Python projects from their own lock files.
#
# Each project becomes several derivations, called stages, so that an edit to its code repeats only the last:
#
# 1. The download runs the ecosystem's tool with the host's network, and runs no code of any package.
# 2. The dependencies are compiled or installed, without a network.
# 3. The project itself is built.
#
# The first two stages do not see the sources, but only the project's skeleton, which has its manifests and its lock
# file. builder/packages/src/project.rs makes the skeleton. Each stage is a `mkDerivation` whose build script also has the
# functions of common.sh and of the ecosystem's own `.sh` file.
{
  lib,
  debian,
  stdenv,
  # `stdenv` without variants, which are other ways to build a package, such as with coverage counters.
  plainStdenv,
  # See ../python.nix.
  pythonEnvironments,
}:
let
  toStore = path: builtins.toFile (baseNameOf path) (builtins.readFile path);

  # The arguments of a project that its dependencies are built with too. Names in upper case are environment variables.
  sharedNames = [ "buildInputs" "doCheck" "env" "nativeBuildInputs" ];
  isVariable = name: builtins.match "[A-Z][A-Z0-9_]*" name != null;

  # Copies the sources into the store, without the files in which package managers keep credentials.
  copySources =
    where: src:
    let
      hasToken =
        path:
        let
          settings = builtins.fromTOML (builtins.readFile path);
        in
        lib.any (registry: registry ? token) ([ settings.registry or { } ] ++ lib.attrValues (settings.registries or { }));
      isWanted =
        path: type:
        let
          name = baseNameOf path;
          isInCargo = baseNameOf (dirOf path) == ".cargo";
        in
        if isInCargo && lib.elem name [ "config" "config.toml" ] && type == "regular" && hasToken path then
          throw "${where}: ${__shown (/. + path)} has a token, which would be copied into the store\nhint: run `cargo login` instead, or make Git ignore that file"
        else
          !lib.elem name [ ".netrc" ".npmrc" "node_modules" ".venv" ]
          && !(isInCargo && lib.hasPrefix "credentials" name)
          # Cargo marks its build directory with this file.
          && !(name == "target" && builtins.pathExists "${path}/CACHEDIR.TAG");
    in
    lib.cleanSourceWith { inherit src; filter = isWanted; };

  # Reads a project, and returns its `details` and the functions that create its stages.
  prepare =
    {
      ecosystem,
      # The final arguments of the project's `mkDerivation`.
      arguments,
      # The project's directory within `src`.
      root,
      # The Debian packages with the ecosystem's tools. They are not used if the project has `buildImage`.
      toolchain,
      # Further files whose store paths the build script gets, by the names of their variables.
      helpers ? { },
    }:
    let
      name = arguments.pname or arguments.name or "the project";
      where = "${lib.locate "src" arguments "src"}: ${name}";
      src = arguments.src or (throw "${name}: give the project's directory as `src`");
      isDirectory = builtins.pathExists (if lib.isPath src then toString src + "/" else "${src}/");
      unpacked = plainStdenv.mkDerivation {
        name = "source";
        inherit src;
        phases = [ "unpackPhase" "installPhase" ];
        installPhase = ''cp -RT . "$out"'';
      };
      directory = if isDirectory then src else unpacked;
      source =
        if !builtins.pathExists src then
          throw "${where}: there is no ${toString src}"
        else
          copySources where directory;
      asPath = value: /. + builtins.unsafeDiscardStringContext value;
      description = builtins.fromJSON (__project {
        inherit ecosystem root where;
        source = asPath source;
        origin = if lib.isPath directory then directory else asPath "${directory}";
      });

      hasImage = arguments.buildImage or null != null;
      unlessImage = lib.optionals (!hasImage);
      copyDirectory =
        directory:
        let
          copy = builtins.path { path = "${source}/${directory}"; name = "source"; };
        in
        "_addDirectory ${copy} ${lib.escapeShellArg directory}";
      common = lib.mapAttrs (_: toStore) helpers // {
        buildImage = arguments.buildImage or null;
        __projectRoot = root;
        __projectSetup = builtins.toFile "${ecosystem}.sh" (
          lib.concatMapStrings builtins.readFile (
            [ ./common.sh ] ++ lib.optional (ecosystem == "python") ../python-environment.sh ++ [ (./. + "/${ecosystem}.sh") ]
          )
        );
      };
      fromSkeleton = common // {
        __skeleton = builtins.storePath description.skeleton;
        __addDirectories = lib.concatLines (map copyDirectory description.wholeDirectories);
      };
    in
    rec {
      inherit (description) details;
      inherit common hasImage unlessImage where;

      # Creates the download, which also checks the version of the toolchain.
      download =
        { needsGit ? description.needsGit, ... }@attributes:
        plainStdenv.mkDerivation (
          fromSkeleton
          // removeAttrs attributes [ "needsGit" ]
          // lib.optionalAttrs (description.downloadId != null) {
            __downloadsFor = description.downloadId;
            preferLocalBuild = true;
          }
          // {
            name = "${ecosystem}-downloads";
            checkToolchain = arguments.checkToolchain or true;
            nativeBuildInputs = unlessImage (
              toolchain ++ lib.optionals (needsGit && description.downloadId != null) (with debian.packages; [ git openssh-client ])
            );
            buildCommand = "_enterSkeleton; _download";
          }
        );

      # Creates a stage that runs the bash function `function` in the skeleton. It gets those of the project's
      # arguments that are in `sharedNames` or in `names`.
      stage =
        function: names: attributes:
        plainStdenv.mkDerivation (
          lib.filterAttrs (name: _: lib.elem name (sharedNames ++ names) || isVariable name) arguments
          // fromSkeleton
          // {
            name = "${ecosystem}-dependencies";
            buildCommand = "_enterSkeleton; ${function}";
          }
          // attributes
        );

      # Returns the arguments of the last stage, given the user's own, and the Debian packages needed at run time.
      lastStage =
        own: runtime:
        own
        // removeAttrs common [ "buildImage" ]
        // {
          __source = source;
          buildInputs = own.buildInputs or [ ] ++ unlessImage runtime;
          nativeBuildInputs = own.nativeBuildInputs or [ ] ++ unlessImage toolchain;
        };
    };

  # Takes a function from the user's own arguments and the final ones, and returns a function like `mkDerivation`.
  projectBuilder = extend: recipe: stdenv.mkDerivation (final: extend (lib.toFunction recipe final) final);
in
{
  buildRustPackage = projectBuilder (
    own: arguments:
    let
      project = prepare {
        inherit arguments;
        ecosystem = "cargo";
        root = arguments.cargoRoot or ".";
        toolchain = [ debian.packages.cargo ];
      };
      __downloads = project.download { inherit (project.details) rustChannel rustVersions; };
      cargoOptions = [ "buildFeatures" "buildNoDefaultFeatures" "cargoBuildFlags" "cargoBuildType" "cargoTestFlags" ];
    in
    project.lastStage own [ ]
    // {
      inherit __downloads;
      __dependencies = project.stage "_compileDependencies" cargoOptions {
        inherit __downloads;
        inherit (project.details) localCrates;
      };
    }
  );

  buildNpmPackage = projectBuilder (
    own: arguments:
    let
      project = prepare {
        inherit arguments;
        ecosystem = "npm";
        root = arguments.npmRoot or ".";
        # node-gyp, which compiles native extensions, needs Python and the headers of Node.js.
        toolchain = with debian.packages; [ libnode-dev nodejs npm python3 ];
        helpers = {
          __npmHelper = ./npm.js;
          __coverageHook = ./coverage-hook.js;
        };
      };
      derive = function: name: from: project.stage function [ ] { inherit name; __modules = from; };
      downloaded = project.download { };
      installed =
        if project.details.hasInstallScripts then derive "_runInstallScripts" "npm-dependencies" downloaded else downloaded;
    in
    project.lastStage own [ debian.packages.nodejs ]
    // {
      __modules = installed;
      __runtimeModules =
        if project.details.hasDevDependencies && !arguments.dontNpmPrune or false then
          derive "_pruneModules" "npm-runtime-dependencies" installed
        else
          installed;
    }
  );

  buildGoModule = projectBuilder (
    own: arguments:
    let
      project = prepare {
        inherit arguments;
        ecosystem = "go";
        root = arguments.modRoot or ".";
        toolchain = [ debian.packages.golang-go ];
      };
      inherit (project.details) imports testImports;
      __downloads = project.download {
        inherit (project.details) goVersion;
        # Go clones a private module with Git, and `go.sum` does not say which modules are private.
        needsGit = true;
      };
      # All projects with the same toolchain share this stage.
      __standardLibrary = plainStdenv.mkDerivation (
        removeAttrs project.common [ "__projectRoot" ]
        // {
          name = "go-standard-library";
          CGO_ENABLED = arguments.CGO_ENABLED or arguments.env.CGO_ENABLED or "";
          nativeBuildInputs = project.unlessImage [ debian.packages.golang-go ];
          buildCommand = "_compileStandardLibrary";
        }
      );
    in
    project.lastStage own [ ]
    // {
      inherit __downloads __standardLibrary;
      __dependencies = project.stage "_compileDependencies" [ "tags" ] {
        inherit __downloads __standardLibrary;
        goImports = lib.unique (imports ++ lib.optionals (arguments.doCheck or false) testImports);
      };
    }
  );

  pythonProject = import ./python.nix { inherit lib debian prepare projectBuilder pythonEnvironments; };
}
