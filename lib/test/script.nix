# Reads the Python of a test's script and cases, and works out what that code needs: which packages,
# and which machines must have a screen.
#
# A case is a named scenario that runs after `testScript`. It consists of pieces of Python, which
# are called steps. A node is one machine of the test. It runs either as a guest (a QEMU virtual
# machine) or as a container.
{
  lib,
  pkgs,
  debian,
  # The evaluated options of the spec (the set that describes the test), and of each of its machines.
  config,
  nodes,
  # The "FILE:LINE" at which `cases` is defined, for error messages.
  casesLocation,
}:
let
  # A step is a string, a path, or a function that returns one of those.
  resolveStep = step: if lib.isFunction step then callStep step else step;
  callStep =
    function:
    let
      arguments = { inherit lib nodes pkgs; };
    in
    function (
      # This builtin is false only for a function whose set pattern lacks `...`.
      if __takesOtherArguments function then
        arguments
      else
        builtins.intersectAttrs (lib.functionArgs function) arguments
    );
  textOf =
    step:
    if step == null then
      ""
    else if lib.isString step then
      import ../base/crlf.nix step
    else
      builtins.readFile step;

  testScript = resolveStep config.testScript;
  text = textOf testScript;
  cases = lib.mapAttrsToList (name: case: {
    inherit (case) timeout;
    name =
      if builtins.match "[^./[:cntrl:]][^/[:cntrl:]]{0,199}" name != null then
        name
      else
        throw "${casesLocation}: a case is called '${name}', but its name has to be valid for a directory: up to 200 bytes, with no '/', and no '.' at the start";
    steps =
      if case.steps != [ ] then
        map (step: textOf (resolveStep step)) case.steps
      else
        throw "${casesLocation}: the case '${name}' has no steps";
  }) config.cases;
  allPython = lib.concatLines ([ text ] ++ lib.concatMap (case: case.steps) cases);
  mentions = pattern: lib.length (builtins.split pattern allPython) > 1;

  # The option `extraPythonPackages` is a function of this set: Debian's python3-NAME packages, by NAME.
  pythonPackages = lib.genAttrs (map (lib.removePrefix "python3-") (
    lib.filter (lib.hasPrefix "python3-") (lib.attrNames pkgs.debian)
  )) (name: pkgs.debian."python3-${name}");
  nixpkgsAliases = {
    pyyaml = pythonPackages.yaml;
    pillow = pythonPackages.pil;
  };
  extraPackages = map (package: "${package}") (config.extraPythonPackages (pythonPackages // nixpkgsAliases));
  ocrPackages = lib.optionals config.enableOCR [
    debian.packages.python3-pil
    debian.packages.tesseract-ocr
  ];
  # A probe uses gdb to evaluate an expression in a process that the script has suspended.
  usesProbes =
    if config.enableProbes != null then
      config.enableProbes
    else
      mentions "suspend" && mentions "\\.(probe|backtrace|force_return)\\(";

  # Searches `code` for calls of the form `OBJECT.METHOD(`, where METHOD matches the pattern `methods`.
  # Returns the names of the methods that are called on the node `nodeName`. If `includeOtherObjects`
  # is true, a call on an object that is not named like any node counts too, since that may be any node.
  findCalls =
    code: methods:
    let
      calls = lib.filter lib.isList (builtins.split "([[:alnum:]_]*)\\.(${methods})\\(" code);
      pythonName = lib.replaceStrings [ "-" ] [ "_" ];
      nodeVariables = map pythonName (lib.attrNames nodes);
    in
    includeOtherObjects: nodeName:
    let
      isNode = object: object == pythonName nodeName || includeOtherObjects && !lib.elem object nodeVariables;
    in
    map lib.last (lib.filter (call: isNode (lib.head call)) calls);
  screenMethods = "screenshot|send_key|send_chars|get_screen_text|get_screen_text_variants|wait_for_text|get_tty_text|wait_until_tty_matches|dump_tty_contents";
  withoutStringsAndComments = lib.concatStrings (
    lib.filter lib.isString (builtins.split "\"[^\"\n]*\"|'[^'\n]*'|#[^\n]*" allPython)
  );
in
{
  inherit text cases;
  file = if lib.isPath testScript then toString testScript else null;
  caseFiles = map toString (
    lib.filter lib.isPath (lib.concatMap (case: map resolveStep case.steps) (lib.attrValues config.cases))
  );
  # Machines depend only on the store paths in the script, so other edits do not rebuild them.
  storePaths = import ./store-paths.nix lib allPython;

  # The packages of the root file system in which the script runs.
  packages = toString (
    [ debian.packages.python3 ] ++ ocrPackages ++ lib.optional usesProbes debian.packages.gdb ++ extraPackages
  );
  options = {
    lint = !config.skipLint && !config.skipTypeCheck;
    exists = testScript != null || config.cases != { };
    ocr = config.enableOCR;
    probes = usesProbes;
    packages = extraPackages;
  };

  # A guest gets a screen if the script might use it.
  possibleScreenCalls = findCalls allPython screenMethods true;
  # If one of the following calls is found for a container, the test fails before it starts. So for
  # these searches, a mention in a comment or a string must not count.
  definiteScreenCalls = findCalls withoutStringsAndComments screenMethods;
  hardwareCalls = findCalls withoutStringsAndComments "set_clock|send_monitor_command|wait_for_qmp_event";
  # A machine's method `watch` traces function calls, which needs a kernel of the machine's own.
  # Other objects have a method `watch` too, so only a call on the node's own name counts.
  kernelCalls = findCalls withoutStringsAndComments "watch" false;
}
