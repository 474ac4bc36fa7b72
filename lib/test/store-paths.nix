# Reduces a string to the store paths and output placeholders in it, and keeps its string context.
# An empty string with that context would not do: `store` installs Debian packages only for the paths
# that occur in a string's text.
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
