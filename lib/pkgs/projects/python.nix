# `pkgs.pythonEnv { project = …; }`, which creates a virtual environment with a Python project and its dependencies.
# default.nix explains the stages of a project's build, and defines `prepare` and `projectBuilder`.
{
  lib,
  debian,
  prepare,
  projectBuilder,
  pythonEnvironments,
}:
{ project, ... }@given:
let
  manifest = project + "/${given.projectRoot or "."}/pyproject.toml";
  declaredName = if builtins.pathExists manifest then (builtins.fromTOML (builtins.readFile manifest)).project.name or null else null;

  extend =
    own: arguments:
    let
      prepared = prepare {
        inherit arguments;
        ecosystem = "python";
        root = arguments.projectRoot or ".";
        toolchain = [ debian.packages.python3-pip ] ++ pythonEnvironments.runtime ++ pythonEnvironments.compilingTools;
        helpers = {
          __downloadScript = ./uv_download.py;
          __instrumentScript = ./instrument.py;
          __coverageHook = ./coverage_hook.py;
        };
      };
      inherit (prepared) details where;
      extras = arguments.extras or [ ];
      groups = arguments.groups or [ ];
      __downloads = prepared.download { inherit extras groups; };

      # Without `uv.lock`, these requirements are resolved by pip and pinned in `store.lock`.
      lookUp = kind: name: details.${kind}.${name} or (throw "${where}: its pyproject.toml has no '${name}' among its ${kind}");
      requirementsOfGroup =
        name: lib.concatMap (entry: if lib.isString entry then [ entry ] else requirementsOfGroup entry.include-group) (lookUp "groups" name);
      requirements =
        if prepared.hasImage && details.dependencies != [ ] then
          throw "${where}: `buildImage` needs a uv.lock, because store.lock pins the files for Debian's Python\nhint: run `uv lock`"
        else
          details.dependencies ++ lib.concatMap (lookUp "extras") extras ++ lib.concatMap requirementsOfGroup groups;

      linkFiles = requirements: pythonEnvironments.linkFiles { inherit requirements; };
      # No lock file of a project pins the tools that build its packages, so `store.lock` does.
      buildTools =
        requirements:
        prepared.stage "_installBuildTools" [ ] {
          name = "python-build-tools";
          linkFiles = linkFiles requirements;
        };
      mayBuildSources = details.hasLock && (if prepared.hasImage then details.mayBuildSourcesElsewhere else details.mayBuildSources);
      # Only the downloaded source archives tell which tools they need, so this reads the download's output.
      sourceRequirements = builtins.fromJSON (
        builtins.unsafeDiscardStringContext (builtins.readFile "${__downloads}/build-requirements.json")
      );
    in
    prepared.lastStage own pythonEnvironments.runtime
    // {
      __applications = lib.concatLines details.applications;
      __buildTools = buildTools details.buildRequirements;
      __dependencies = prepared.stage "_installDependencies" [ ] {
        inherit __downloads;
        linkFiles = lib.optionalString (!details.hasLock) (
          pythonEnvironments.linkFiles {
            inherit requirements;
            buildInputs = given.buildInputs or [ ];
            nativeBuildInputs = given.nativeBuildInputs or [ ];
          }
        );
        __buildTools = lib.optionalString mayBuildSources (buildTools sourceRequirements);
      };
      # The files of coverage.py, which only a build with the variant `coverage` needs.
      __coveragePy = lib.optionalString (lib.hasInfix "coverage" (arguments.__variants or "")) (
        debian.tree {
          name = "coverage.py";
          packages = "python3-coverage";
          only = "python3-coverage";
        }
      );
    };
in
if given ? requirements then
  throw "${lib.locate "project" given "pythonEnv"}: pythonEnv takes `project` or `requirements`, and not both"
else
  projectBuilder extend (
    { name = if declaredName == null then "python-env" else declaredName; } // removeAttrs given [ "project" ] // { src = project; }
  )
