# Functions that write the syntax of systemd's unit files; see systemd.syntax(7).
let
  lib = import ../base;
  inherit (import ../modules/option-helpers.nix) formatSetting;
in
rec {
  quote = word: "\"${lib.replaceStrings [ "\\" "\"" "\n" "\r" "%" ] [ "\\\\" "\\\"" "\\n" "\\r" "%%" ] word}\"";

  # Formats a program and its arguments for `ExecStart=`. The leading colon stops systemd from
  # substituting environment variables.
  commandLine = words: toString (map quote ([ ":${lib.head words}" ] ++ lib.tail words));

  # Formats one section of a unit file. A setting that is a list gets a line for each item, and a
  # setting that is null gets no line.
  section =
    title: settings:
    let
      # A line break becomes a space, unless a backslash continues the line.
      joinLines = lib.replaceStrings [ "\\\n" "\n" ] [ "\\\n" " " ];
      line = name: value: "${name}=${joinLines (formatSetting "true" "false" value)}\n";
      lines = name: value: lib.concatMapStrings (line name) (lib.remove null (lib.toList value));
    in
    "[${title}]\n${lib.concatStrings (lib.mapAttrsToList lines settings)}\n";
}
