# Functions for writing packages.
lib:
let
  word = yes: no: truth: if truth then yes else no;
in
rec {
  # That output of a package if it has it, unless one was chosen already.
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

  # Hashes that nothing has. A download that is given one fails, and shows the right one.
  fakeHash = "sha256-AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=";
  fakeSha256 = lib.concatStrings (lib.genList (_: "0") 64);

  enableFeature = truth: name: "--${word "enable" "disable" truth}-${name}";
  withFeature = truth: name: "--${word "with" "without" truth}-${name}";
  cmakeBool = name: truth: "-D${name}:BOOL=${word "TRUE" "FALSE" truth}";
  cmakeFeature = name: value: "-D${name}:STRING=${value}";
  mesonOption = name: value: "-D${name}=${value}";
  mesonBool = name: truth: mesonOption name (word "true" "false" truth);
  mesonEnable = name: truth: mesonOption name (word "enabled" "disabled" truth);
}
