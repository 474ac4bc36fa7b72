# Formats a group of options as a Markdown table, for docs/reference/options.md.
lib:
let
  escapeCell = lib.replaceStrings [ "|" "\n" ] [ "\\|" " " ];

  toNixSyntax =
    value:
    if lib.isList value then
      "[ ${lib.concatMapStrings (item: "${toNixSyntax item} ") value}]"
    else if lib.isAttrs value then
      "{ ${lib.concatStrings (lib.mapAttrsToList (name: item: "${name} = ${toNixSyntax item}; ") value)}}"
    else
      builtins.toJSON value;

  # Returns a phrase such as "null, a string or a path", in which no alternative is repeated.
  # In types.nix, `either` gives a type its `alternatives`, `listOf` its `itemType`, `attrsOf` its
  # `valueType`, and `submodule` its `modules`.
  describeType =
    type:
    let
      alternativesOf = type: if type ? alternatives then lib.concatMap alternativesOf type.alternatives else [ type ];
      phrases = lib.unique (map describeAlternative (alternativesOf type));
    in
    lib.optionalString (lib.length phrases > 1) "${lib.concatStringsSep ", " (lib.init phrases)} or "
    + lib.last phrases;

  describeAlternative =
    type:
    if type ? itemType then
      "a list (each item is ${describeType type.itemType})"
    else if type ? valueType then
      "a set (each value is ${describeType type.valueType})"
    else
      lib.replaceStrings [ "true or false" ", such as pkgs.curl" ] [ "a Boolean" "" ] type.description;

  # Returns the rows of the options that are nested in a value of this type.
  nestedRows =
    path: type:
    if type ? modules then
      rows path
        (lib.evalModules {
          inherit (type) modules;
          specialArgs.name = "NAME";
        }).options
    else if type ? itemType then
      nestedRows (path ++ [ "*" ]) type.itemType
    else if type ? valueType then
      nestedRows (path ++ [ "NAME" ]) type.valueType
    else
      lib.concatMap (nestedRows path) (type.alternatives or [ ]);

  # Returns the rows of one option, or of a group of options.
  rows =
    path: option:
    let
      default = option.defaultText or (lib.optionalString (option ? default) "`${toNixSyntax option.default}`");
      cells = [
        "`${lib.concatStringsSep "." path}`"
        (describeType option.type)
        default
        option.description
      ];
    in
    if option._type or null != "option" then
      lib.concatLists (lib.mapAttrsToList (name: rows (path ++ [ name ])) option)
    else if option.internal or false then
      [ ]
    else
      [ "| ${lib.concatMapStringsSep " | " escapeCell cells} |" ]
      ++ lib.optionals (option.visible or true == true) (nestedRows path option.type);
in
path: options:
lib.concatLines (
  [
    "| Option | Type | Default | Description |"
    "|---|---|---|---|"
  ]
  ++ rows path options
)
