# Joining, replacing, cutting and matching `size` lines.
{ size }:
with builtins;
let
  lines = genList (n: "package-${toString n}-1.${toString (bitAnd n 31)} /usr/lib/${toString n}.so") size;
  text = replaceStrings [ "/usr" ".so" ] [ "/opt/local" ".a" ] (concatStringsSep "\n" lines);
  describe =
    line:
    let
      parts = match "([a-z]+)-([0-9]+)-([^ ]*) (.*)" line;
    in
    substring 0 3 (head parts) + ":${baseNameOf (elemAt parts 3)}:${toString (splitVersion (elemAt parts 2))}";
in
hashString "sha256" (toJSON (map describe (filter isString (split "\n" text))))
