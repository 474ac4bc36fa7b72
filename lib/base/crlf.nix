# Repairs an indented string (''…'') that comes from a Nix file with CRLF line endings.
#
# Nix strips neither the first line break nor the indentation from such a string, so bash and Python
# cannot run it. This function returns the value that the string would have in a file with LF line
# endings. It recognises the string by its leading "\r\n", and returns any other value unchanged.
value:
let
  lines = builtins.filter builtins.isString (builtins.split "\r\n" value);
  # Each match is a list that holds the leading spaces of one non-blank line.
  indentMatches = builtins.filter (match: match != null) (map (builtins.match "( *)[^ ].*") lines);
  smallestIndent = builtins.head (builtins.head (builtins.sort builtins.lessThan indentMatches ++ [ [ "" ] ]));
  lastLine = builtins.elemAt lines (builtins.length lines - 1);
  spacesBeforeClosingQuotes =
    if builtins.match " *" lastLine == null then 0 else builtins.stringLength lastLine;
  body = builtins.substring 0 (builtins.stringLength value - spacesBeforeClosingQuotes) value;
in
if builtins.isString value && builtins.substring 0 2 value == "\r\n" then
  builtins.substring 1 (-1) (builtins.replaceStrings [ "\r\n${smallestIndent}" "\r\n" ] [ "\n" "\n" ] body)
else
  value
