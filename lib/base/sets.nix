# The part of `lib` that works on attribute sets.
lib: rec {
  inherit (builtins)
    attrNames
    attrValues
    hasAttr
    listToAttrs
    mapAttrs
    ;

  nameValuePair = name: value: { inherit name value; };
  optionalAttrs = condition: set: if condition then set else { };
  genAttrs = names: function: listToAttrs (map (name: nameValuePair name (function name)) names);
  mapAttrsToList = function: set: attrValues (mapAttrs function set);
  mapAttrs' = function: set: listToAttrs (mapAttrsToList function set);
  filterAttrs = keep: set: removeAttrs set (builtins.filter (name: !keep name set.${name}) (attrNames set));
  recursiveUpdate =
    old: new:
    old
    // mapAttrs (
      name: value:
      if lib.isAttrs value && lib.isAttrs (old.${name} or null) then recursiveUpdate old.${name} value else value
    ) new;
  concatMapAttrs = function: set: builtins.foldl' (all: more: all // more) { } (mapAttrsToList function set);
  attrByPath =
    path: fallback: set:
    if path == [ ] then
      set
    else if set ? ${lib.head path} then
      attrByPath (lib.tail path) fallback set.${lib.head path}
    else
      fallback;
  isDerivation = value: value.type or null == "derivation";

  # `locate name set fallback` returns the "FILE:LINE" at which the attribute `name` of `set` is
  # defined, or `fallback` if the position is unknown. It also returns `fallback` if the attribute is defined
  # in `store`'s own library and `fallback` is a "FILE:LINE" in one of your files. This function is not in nixpkgs.
  locate =
    name: set: fallback:
    let
      position = builtins.unsafeGetAttrPos name set;
      isInLibrary = location: builtins.match "/?<store>.*" location != null;
      isUsersLine = builtins.isString fallback && !isInLibrary fallback && builtins.match ".*:[0-9]+" fallback != null;
    in
    if position == null || isInLibrary position.file && isUsersLine then
      fallback
    else
      "${position.file}:${toString position.line}";
}
