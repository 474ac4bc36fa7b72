# The syntax of systemd's unit files; see systemd.syntax(7).
let
  lib = import ../base;
  inherit (import ./common.nix) text;
in
rec {
  quote = word: "\"${lib.replaceStrings [ "\\" "\"" "\n" "\r" "%" ] [ "\\\\" "\\\"" "\\n" "\\r" "%%" ] word}\"";

  # The colon turns off the substitution of variables.
  commandLine = words: toString (map quote ([ ":${lib.head words}" ] ++ lib.tail words));

  # A list gives a line for each item, and null gives none.
  section =
    title: settings:
    let
      oneLine = lib.replaceStrings [ "\\\n" "\n" ] [ "\\\n" " " ];
      line = name: value: "${name}=${oneLine (text "true" "false" value)}\n";
      lines = name: value: lib.concatMapStrings (line name) (lib.filter (it: it != null) (lib.toList value));
    in
    "[${title}]\n${lib.concatStrings (lib.mapAttrsToList lines settings)}\n";
}
