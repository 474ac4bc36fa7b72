# Gives an indented string from a file with CRLF line ends the value that it has with LF. Nix leaves
# such a string as it is, indentation and all, which neither bash nor Python can run. It is known by
# its start, where Nix would have dropped the line end. Any other value is returned as it is.
value:
let
  lines = builtins.filter builtins.isString (builtins.split "\r\n" value);
  indents = builtins.filter (found: found != null) (map (builtins.match "( *)[^ ].*") lines);
  indent = builtins.head (builtins.head (builtins.sort builtins.lessThan indents ++ [ [ "" ] ]));
  last = builtins.elemAt lines (builtins.length lines - 1);
  closing = if builtins.match " *" last == null then 0 else builtins.stringLength last;
  body = builtins.substring 0 (builtins.stringLength value - closing) value;
in
if builtins.isString value && builtins.substring 0 2 value == "\r\n" then
  builtins.substring 1 (-1) (builtins.replaceStrings [ "\r\n${indent}" "\r\n" ] [ "\n" "\n" ] body)
else
  value
