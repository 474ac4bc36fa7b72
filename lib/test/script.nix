# A spec's script and cases, and what they need.
# `where` is the place of its cases.
{ lib, pkgs, debian, config, nodes, where }:
let
  resolve = step: if lib.isFunction step then call step else step;
  written = resolve config.testScript;
  textOf = step: if step == null then "" else if lib.isString step then import ../base/crlf.nix step else builtins.readFile step;
  call =
    function:
    let
      all = { inherit lib nodes pkgs; };
    in
    function (if __takesOtherArguments function then all else builtins.intersectAttrs (lib.functionArgs function) all);

  python = lib.genAttrs (map (lib.removePrefix "python3-") (lib.filter (lib.hasPrefix "python3-") (lib.attrNames pkgs.debian))) (
    name: pkgs.debian."python3-${name}"
  );
  extra = map (package: "${package}") (config.extraPythonPackages (python // { pyyaml = python.yaml; pillow = python.pil; }));
  ocr = lib.optionals config.enableOCR (with debian.packages; [ python3-pil tesseract-ocr ]);
in
rec {
  file = if lib.isPath written then toString written else null;
  text = textOf written;
  cases = lib.mapAttrsToList (name: it: {
    inherit (it) timeout;
    name =
      if builtins.match "[^./[:cntrl:]][^/[:cntrl:]]{0,199}" name != null then
        name
      else
        throw "${where}: a case is called '${name}', and its name is that of a folder: up to 200 bytes, with no '/', and no '.' at the start";
    steps = if it.steps != [ ] then map (step: textOf (resolve step)) it.steps else throw "${where}: the case '${name}' has no steps";
  }) config.cases;
  caseFiles = map toString (lib.filter lib.isPath (lib.concatMap (it: map resolve it.steps) (lib.attrValues config.cases)));
  # With every step of every case.
  whole = lib.concatLines ([ text ] ++ lib.concatMap (it: it.steps) cases);
  # The rest of the script is left out of the machines' roots, so that an edit keeps those.
  inputs = import ./store-paths.nix lib whole;

  # What its root has to have.
  packages = toString ([ debian.packages.python3 ] ++ ocr ++ lib.optional options.probes debian.packages.gdb ++ extra);
  options = {
    lint = !config.skipLint && !config.skipTypeCheck;
    exists = written != null || config.cases != { };
    ocr = config.enableOCR;
    probes = if config.enableProbes != null then config.enableProbes else lib.all (it: lib.length (builtins.split it whole) > 1) [ "suspend" "\\.(probe|backtrace|force_return)\\(" ];
    packages = extra;
  };

  # Those of `calls`, a pattern, that it makes on a node. With `mayBeAny`, a variable counts as the node too.
  callsOn =
    text: calls:
    let
      found = lib.filter lib.isList (builtins.split "([[:alnum:]_]*)\\.(${calls})\\(" text);
      variable = lib.replaceStrings [ "-" ] [ "_" ];
      variables = map variable (lib.attrNames nodes);
    in
    mayBeAny: name: map lib.last (lib.filter (it: lib.head it == variable name || mayBeAny && !lib.elem (lib.head it) variables) found);
  screen = "screenshot|send_key|send_chars|get_screen_text|get_screen_text_variants|wait_for_text|get_tty_text|wait_until_tty_matches|dump_tty_contents";
  screenCalls = callsOn whole screen;
  # A mention in a comment or a string must not have a container refused.
  code = lib.concatStrings (lib.filter lib.isString (builtins.split "\"[^\"\n]*\"|'[^'\n]*'|#[^\n]*" whole));
  surelyScreenCalls = callsOn code screen;
  hardwareCalls = callsOn code "set_clock|send_monitor_command|wait_for_qmp_event";
  # Other objects have a method of this name too.
  kernelCalls = callsOn code "watch" false;
}
