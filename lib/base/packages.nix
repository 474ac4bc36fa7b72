# The part of `lib` that selects a package's outputs and formats flags for build systems.
lib:
let
  choose =
    ifEnabled: ifDisabled: enabled:
    if enabled then ifEnabled else ifDisabled;
in
rec {
  # `getOutput name package` returns the package's output `name`, or its output `out` if it has no
  # such output. If an output was already selected, as in `foo.dev`, the package is returned
  # unchanged.
  getOutput =
    name: package:
    if package.outputSpecified or false then package else package.${name} or package.out or package;
  getBin = getOutput "bin";
  getDev = getOutput "dev";
  getLib = getOutput "lib";
  getMan = getOutput "man";
  getExe' = package: program: "${getBin package}/bin/${program}";
  getExe =
    package:
    getExe' package (package.meta.mainProgram or package.pname or (builtins.parseDrvName package.name).name);
  makeLibraryPath = lib.concatMapStringsSep ":" (package: "${getLib package}/lib");

  # A hash that matches no file. A download with this hash fails, and the error shows the correct hash.
  fakeHash = "sha256-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
  fakeSha256 = lib.concatStrings (lib.genList (_: "0") 64);

  enableFeature = enabled: name: "--${choose "enable" "disable" enabled}-${name}";
  withFeature = enabled: name: "--${choose "with" "without" enabled}-${name}";
  cmakeBool = name: enabled: "-D${name}:BOOL=${choose "TRUE" "FALSE" enabled}";
  cmakeFeature = name: value: "-D${name}:STRING=${value}";
  mesonOption = name: value: "-D${name}=${value}";
  mesonBool = name: enabled: mesonOption name (choose "true" "false" enabled);
  mesonEnable = name: enabled: mesonOption name (choose "enabled" "disabled" enabled);
}
