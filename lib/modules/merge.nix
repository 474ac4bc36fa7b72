# From the definitions of one option to its value.
#
# A definition is `{ where, value }`, and `where` is "FILE:LINE". `path` names the option, as a list.
lib: rec {
  showPath = lib.concatStringsSep ".";

  showValue =
    value:
    if lib.isDerivation value then
      "a package"
    else if lib.isList value || lib.isAttrs value || builtins.isFunction value then
      { list = "a list"; set = "a set"; lambda = "a function"; }.${builtins.typeOf value}
    else if lib.isPath value then
      toString value
    else
      builtins.toJSON value;

  # The definition of one attribute of a definition that is a set.
  member = definition: name: {
    where = lib.locate name definition.value definition.where;
    value = definition.value.${name};
  };

  # For each name, the definitions of that attribute.
  byName =
    definitions:
    builtins.zipAttrsWith (_: lib.id) (
      map (definition: lib.mapAttrs (name: _: member definition name) definition.value) definitions
    );

  # The definitions that count: `mkIf` and `mkMerge` are undone, and the best priority wins.
  winners =
    definitions:
    let
      open =
        priority: where: value:
        {
          merge = lib.concatMap (open priority where) value.contents;
          "if" =
            if lib.isBool value.condition then
              lib.optionals value.condition (open priority where value.content)
            else
              throw "${where}: mkIf needs true or false, not ${showValue value.condition}";
          override = [
            {
              inherit where;
              inherit (value) priority;
              value = value.content;
            }
          ];
        }
        .${value._type or ""} or [ { inherit priority where value; } ];
      all = lib.concatMap (definition: open 100 definition.where definition.value) definitions;
      best = lib.foldl' (best: definition: lib.min best definition.priority) 9999 all;
    in
    # What an override holds is looked at only if it wins.
    inOrder (
      lib.concatMap (
        definition:
        if lib.elem (definition.value._type or "") [ "merge" "if" "override" ] then winners [ definition ] else [ definition ]
      ) (lib.filter (definition: definition.priority == best) all)
    );

  inOrder =
    definitions:
    let
      isOrdered = definition: definition.value._type or "" == "order";
      rank = definition: if isOrdered definition then definition.value.priority else 1000;
      open = definition: if isOrdered definition then winners [ (definition // { value = definition.value.content; }) ] else [ definition ];
    in
    if lib.any isOrdered definitions then lib.concatMap open (lib.sort (a: b: rank a < rank b) definitions) else definitions;

  # The value of definitions that have won.
  mergeTyped =
    path: type: definitions:
    let
      wrong = lib.filter (definition: !type.check definition.value) definitions;
      inherit (lib.head wrong) where value;
    in
    if wrong == [ ] then
      type.merge path definitions
    else
      throw "${where}: the option '${showPath path}' takes ${type.description}, not ${showValue value}${likelyFix type value}";

  # A line for the end of a message, or nothing.
  likelyFix =
    type: value:
    let
      fits = type: value: type.check value && (!(lib.isList value && type ? item) || lib.all type.item.check value);
      isLiteral = lib.isString value && builtins.match "-?[1-9][0-9]{0,17}|0|true|false" value != null;
      # Of the members of an `either`, too.
      specific = lib.concatMap (it: lib.optional (it ? hint) (it.hint value)) ([ type ] ++ type.members or [ ]);
    in
    if isLiteral && fits type (builtins.fromJSON value) then
      "\nhint: write ${value}, without the quotes"
    else if (lib.isInt value || lib.isFloat value) && fits type (toString value) then
      "\nhint: write \"${toString value}\", with quotes"
    else if !lib.isList value && fits type [ value ] then
      "\nhint: put it in a list: [ … ]"
    else if lib.isList value && lib.length value == 1 && fits type (lib.head value) then
      "\nhint: leave out the [ ]"
    else
      lib.findFirst (hint: hint != "") "" specific;

  mergeEqual =
    path: definitions:
    let
      first = (lib.head definitions).value;
      show = definition: "\n  ${definition.where}: ${showValue definition.value}";
    in
    if lib.all (definition: definition.value == first) (lib.tail definitions) then
      first
    else
      throw "${(lib.last definitions).where}: the option '${showPath path}' has conflicting values:${lib.concatMapStrings show definitions}\nhint: lib.mkForce makes one win, and lib.mkDefault makes one give way";
}
