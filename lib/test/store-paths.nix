# Reduces a string to the store paths and output placeholders in it, and keeps its string context.
# The context alone would not do: the builder installs Debian packages only for paths in a string's text.
lib: text:
let
  matches = lib.filter lib.isList (
    builtins.split "(${builtins.storeDir}/[[:alnum:]+._?=-]+|/[0-9a-z]{52})" text
  );
  paths = map (groups: builtins.unsafeDiscardStringContext (lib.head groups)) matches;
  sortedUniquePaths = lib.attrNames (lib.genAttrs paths (_: null));
  emptyStringWithContext = lib.substring 0 0 text;
in
toString sortedUniquePaths + emptyStringWithContext
