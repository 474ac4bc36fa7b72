# Reduces a text to the store paths and the placeholders of outputs in it, and keeps its context.
# The context alone is not enough for a root: the builder installs packages only for the paths in its text.
lib: text:
let
  matches = lib.filter lib.isList (builtins.split "(${builtins.storeDir}/[[:alnum:]+._?=-]+|/[0-9a-z]{52})" text);
  paths = map (groups: builtins.unsafeDiscardStringContext (lib.head groups)) matches;
in
toString (lib.attrNames (lib.genAttrs paths (_: null))) + lib.substring 0 0 text
