# The part of `lib` that works on strings.
lib: rec {
  inherit (builtins)
    concatStringsSep
    replaceStrings
    stringLength
    substring
    ;

  optionalString = condition: text: if condition then text else "";
  concatStrings = concatStringsSep "";
  concatMapStringsSep =
    separator: function: items:
    concatStringsSep separator (map function items);
  concatMapStrings = concatMapStringsSep "";
  concatLines = concatMapStrings (line: "${line}\n");
  hasPrefix = prefix: text: substring 0 (stringLength prefix) text == prefix;
  hasSuffix =
    suffix: text:
    let
      start = stringLength text - stringLength suffix;
    in
    start >= 0 && substring start (-1) text == suffix;
  hasInfix = part: text: part == "" || replaceStrings [ part ] [ "" ] text != text;
  escape = characters: replaceStrings characters (map (character: "\\${character}") characters);
  escapeRegex = escape [
    "\\"
    "["
    "{"
    "("
    ")"
    "^"
    "$"
    "?"
    "*"
    "+"
    "|"
    "."
  ];
  splitString =
    separator: text:
    # `substring 0 0 text` is empty, and gives each piece the string context of `text`.
    map (piece: substring 0 0 text + piece) (
      builtins.filter builtins.isString (builtins.split (escapeRegex separator) text)
    );
  boolToString = value: if value then "true" else "false";
  removePrefix =
    prefix: text: if hasPrefix prefix text then substring (stringLength prefix) (-1) text else text;
  removeSuffix =
    suffix: text:
    if hasSuffix suffix text then substring 0 (stringLength text - stringLength suffix) text else text;
  escapeShellArg = word: "'${replaceStrings [ "'" ] [ "'\\''" ] (toString word)}'";
  escapeShellArgs = concatMapStringsSep " " escapeShellArg;
  makeBinPath = concatMapStringsSep ":" (package: "${lib.getBin package}/bin");

  # Turns a string into a valid name for a store object, by replacing the characters that such a name cannot have.
  sanitizeDerivationName =
    text:
    let
      pieces = builtins.split "[^[:alnum:]+._?=-]+" (builtins.unsafeDiscardStringContext text);
      joined = concatMapStrings (piece: if lib.isList piece then "-" else piece) pieces;
      name = lib.head (builtins.match "[.]*([^.].*|)" joined);
    in
    if name == "" then "unknown" else substring 0 200 name;
}
