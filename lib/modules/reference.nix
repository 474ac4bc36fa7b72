# Options as the rows of a Markdown table, for docs/reference/options.md.
lib:
let
  cell = lib.replaceStrings [ "|" "\n" ] [ "\\|" " " ];

  show =
    value:
    if lib.isList value then
      "[ ${lib.concatMapStrings (item: "${show item} ") value}]"
    else if lib.isAttrs value then
      "{ ${lib.concatStrings (lib.mapAttrsToList (name: item: "${name} = ${show item}; ") value)}}"
    else
      builtins.toJSON value;

  describe =
    type:
    if type ? members then
      lib.concatMapStringsSep " or " describe type.members
    else if type ? item then
      "a list (each ${describe type.item})"
    else if type ? value then
      "a set (each ${describe type.value})"
    else
      lib.replaceStrings [ "true or false" ", such as pkgs.curl" ] [ "a Boolean" "" ] type.description;

  # The options within a value of this type.
  within =
    path: type:
    if type ? modules then
      rows path (lib.evalModules { inherit (type) modules; specialArgs.name = "NAME"; }).options
    else if type ? item then
      within (path ++ [ "*" ]) type.item
    else if type ? value then
      within (path ++ [ "NAME" ]) type.value
    else
      lib.concatMap (within path) (type.members or [ ]);

  rows =
    path: it:
    let
      default = it.defaultText or (lib.optionalString (it ? default) "`${show it.default}`");
      cells = [ "`${lib.concatStringsSep "." path}`" (describe it.type) default it.description ];
    in
    if it._type or null != "option" then
      lib.concatLists (lib.mapAttrsToList (name: rows (path ++ [ name ])) it)
    else
      lib.optionals (!it.internal or false) (
        [ "| ${lib.concatMapStringsSep " | " cell cells} |" ] ++ lib.optionals (it.visible or true == true) (within path it.type)
      );
in
path: options: lib.concatLines ([ "| Option | Takes | Default | |" "|---|---|---|---|" ] ++ rows path options)
