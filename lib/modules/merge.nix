# Merges the definitions of one option into its value, for the module system.
#
# A definition is a value that a module assigns to an option. It is passed around as `{ where, value }`,
# in which `where` is "FILE:LINE". A `path` is the name of an option as a list.
lib: rec {
  showPath = lib.concatStringsSep ".";

  # Describes a value briefly, for an error message.
  showValue =
    value:
    if lib.isDerivation value then
      "a package"
    else if lib.isList value then
      "a list"
    else if lib.isAttrs value then
      "a set"
    else if builtins.isFunction value then
      "a function"
    else if lib.isPath value then
      toString value
    else
      builtins.toJSON value;

  # Given definitions whose values are sets, returns for each attribute name the list of its definitions.
  # `lib.locate name set fallback` returns the "FILE:LINE" of an attribute, or else `fallback`.
  definitionsByName =
    definitions:
    let
      attributeOf = definition: name: value: {
        where = lib.locate name definition.value definition.where;
        inherit value;
      };
    in
    builtins.zipAttrsWith (_: lib.id) (
      map (definition: lib.mapAttrs (attributeOf definition) definition.value) definitions
    );

  # Returns the definitions that take effect. It flattens `mkMerge`, drops each `mkIf` whose condition is
  # false, keeps only the lowest `mkOverride` priority, and sorts by `mkOrder`.
  effectiveDefinitions =
    definitions:
    let
      defaultPriority = 100;
      flatten =
        where: value:
        let
          property = value._type or null;
        in
        if property == null then
          [
            {
              inherit where value;
              priority = defaultPriority;
            }
          ]
        else if property == "merge" then
          lib.concatMap (flatten where) value.contents
        else if property == "if" && !lib.isBool value.condition then
          throw "${where}: mkIf needs true or false, not ${showValue value.condition}"
        else if property == "if" then
          lib.optionals value.condition (flatten where value.content)
        else if property == "override" then
          [
            {
              inherit where;
              inherit (value) priority;
              value = value.content;
            }
          ]
        else
          [
            {
              inherit where value;
              priority = defaultPriority;
            }
          ];
      flattened = lib.concatMap (definition: flatten definition.where definition.value) definitions;
      lowestPriority = lib.foldl' (lowest: definition: lib.min lowest definition.priority) 9999 flattened;
      winners = lib.filter (definition: definition.priority == lowestPriority) flattened;
      # The contents of an `mkOverride` may be wrapped in a further `mkIf`, `mkMerge` or
      # `mkOverride`. Those are evaluated only if the outer `mkOverride` wins.
      resolveNested =
        definition:
        if
          lib.elem (definition.value._type or "") [
            "merge"
            "if"
            "override"
          ]
        then
          effectiveDefinitions [ definition ]
        else
          [ definition ];
    in
    sortByOrder (lib.concatMap resolveNested winners);

  # Sorts definitions by their `mkOrder` priority, and removes that wrapper.
  sortByOrder =
    definitions:
    let
      hasOrder = definition: definition.value._type or "" == "order";
      orderOf = definition: if hasOrder definition then definition.value.priority else 1000;
      unwrap =
        definition:
        if hasOrder definition then
          effectiveDefinitions [ (definition // { value = definition.value.content; }) ]
        else
          [ definition ];
    in
    if lib.any hasOrder definitions then
      lib.concatMap unwrap (lib.sort (a: b: orderOf a < orderOf b) definitions)
    else
      definitions;

  # Checks effective definitions against the option's type, and merges them as that type prescribes.
  mergeTyped =
    path: type: definitions:
    let
      invalid = lib.filter (definition: !type.check definition.value) definitions;
      inherit (lib.head invalid) where value;
    in
    if invalid == [ ] then
      type.merge path definitions
    else
      throw "${where}: the option '${showPath path}' takes ${type.description}, not ${showValue value}${typeErrorHint type value}";

  # Returns a "\nhint: …" line that says how to make the value fit the type, or "" if no fix is obvious.
  # types.nix describes a type's attributes, such as `itemType`, `alternatives` and `hint`.
  typeErrorHint =
    type: value:
    let
      fits =
        value: type.check value && (!(lib.isList value && type ? itemType) || lib.all type.itemType.check value);
      isQuotedLiteral = lib.isString value && builtins.match "-?[1-9][0-9]{0,17}|0|true|false" value != null;
      hintsOfTypes = lib.concatMap (type: lib.optional (type ? hint) (type.hint value)) (
        [ type ] ++ type.alternatives or [ ]
      );
    in
    if isQuotedLiteral && fits (builtins.fromJSON value) then
      "\nhint: write ${value}, without the quotes"
    else if (lib.isInt value || lib.isFloat value) && fits (toString value) then
      "\nhint: write \"${toString value}\", with quotes"
    else if !lib.isList value && fits [ value ] then
      "\nhint: put it in a list: [ … ]"
    else if lib.isList value && lib.length value == 1 && fits (lib.head value) then
      "\nhint: leave out the [ ]"
    else
      lib.findFirst (hint: hint != "") "" hintsOfTypes;

  # Merges definitions that all have to have the same value.
  mergeEqual =
    path: definitions:
    let
      first = (lib.head definitions).value;
      show = definition: "\n  ${definition.where}: ${showValue definition.value}";
    in
    if lib.all (definition: definition.value == first) (lib.tail definitions) then
      first
    else
      throw "${(lib.last definitions).where}: the option '${showPath path}' has conflicting values:${lib.concatMapStrings show definitions}\nhint: wrap a value in lib.mkForce to make it win, or in lib.mkDefault to let the others override it";
}
