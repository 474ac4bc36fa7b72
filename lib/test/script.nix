# A spec's script, and what it needs.
{ lib, pkgs, config, nodes }:
let
  written = if lib.isFunction config.testScript then call config.testScript else config.testScript;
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
  ocr = lib.optionals config.enableOCR (with pkgs.debian; [ python3-pil tesseract-ocr ]);
in
rec {
  file = if lib.isPath written then toString written else null;
  text =
    if written == null then
      ""
    else if lib.isString written then
      import ../base/crlf.nix written
    else
      builtins.readFile written;

  # What its root has to have.
  packages = toString ([ pkgs.debian.python3 ] ++ ocr ++ extra);
  options = {
    lint = !config.skipLint && !config.skipTypeCheck;
    exists = written != null;
    ocr = config.enableOCR;
    packages = extra;
  };

  # Whether it makes a call that takes a screen on this node, or on a variable that may be any.
  usesScreen =
    let
      calls = "screenshot|send_key|send_chars|get_screen_text|get_screen_text_variants|wait_for_text|get_tty_text|wait_until_tty_matches|dump_tty_contents";
      receivers = map lib.head (lib.filter lib.isList (builtins.split "([[:alnum:]_]*)\\.(${calls})\\(" text));
      variable = lib.replaceStrings [ "-" ] [ "_" ];
      variables = map variable (lib.attrNames nodes);
    in
    name: lib.any (receiver: receiver == variable name || !lib.elem receiver variables) receivers;
}
