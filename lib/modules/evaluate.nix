# The module system: from a list of modules to one configuration.
lib:
let
  inherit (import ./merge.nix lib)
    byName
    mergeTyped
    showPath
    showValue
    winners
    ;

  isOption = value: value._type or null == "option";

  collect = import ./load.nix lib;

  # Moves properties from around a set to around its attributes, so that the names can be read
  # without a condition, which may depend on the configuration.
  pushDown =
    path:
    { where, value, ... }:
    let
      inside = value: pushDown path { inherit where value; };
      wrap =
        property:
        map (
          definition:
          definition // { wrappers = definition.wrappers ++ [ property ]; }
        ) (inside value.content);
    in
    {
      merge = lib.concatMap inside value.contents;
      "if" = wrap (lib.mkIf value.condition);
      override = wrap (lib.mkOverride value.priority);
    }
    .${value._type or ""} or (
      if lib.isAttrs value then
        [ { inherit where value; wrappers = [ ]; } ]
      else
        throw "${where}: '${showPath path}' takes a set of options, not ${showValue value}"
    );

  children =
    path: definitions:
    builtins.zipAttrsWith (_: lib.concatLists) (
      map (
        set:
        lib.mapAttrs (_: map (child: child // { value = lib.pipe child.value set.wrappers; })) (byName [ set ])
      ) (lib.concatMap (pushDown path) definitions)
    );

  # An option as modules see it in `options`: its declaration, with `value`, `isDefined`, and `where`
  # it is given a value other than its default.
  evalOption =
    path: near: declarations: definitions:
    let
      inherit (lib.head declarations) where value;
      default = lib.optional (value ? default) { inherit where; value = lib.mkOptionDefault value.default; };
      won = winners (default ++ definitions);
      given = winners definitions;
    in
    value
    // {
      isDefined = won != [ ];
      where = if given == [ ] then null else (lib.last given).where;
      value =
        if lib.length declarations > 1 then
          throw "${(lib.last declarations).where}: the option '${showPath path}' is declared twice; also at ${where}"
        else if won == [ ] then
          throw "${near}the option '${showPath path}' needs a value"
        else if value.readOnly or false && value ? default && given != [ ] then
          throw "${(lib.last given).where}: the option '${showPath path}' can only be read"
        else
          (value.apply or lib.id) (mergeTyped path value.type won);
    };

  # The configuration and the options below `path`, and each definition that has no option.
  level =
    freeform: path: declarations: definitions:
    let
      declared = byName declarations;
      defined = children path definitions;
      near = lib.optionalString (definitions != [ ]) "${(lib.last definitions).where}: ";
      results = lib.mapAttrs (
        name: here:
        if lib.any (declaration: isOption declaration.value) here then
          rec {
            options = evalOption (path ++ [ name ]) near here (defined.${name} or [ ]);
            config = options.value;
            # Nothing else need ever read it.
            unknown = if options.readOnly or false && defined ? ${name} then builtins.seq config [ ] else [ ];
          }
        else
          level [ ] (path ++ [ name ]) here (defined.${name} or [ ])
      ) declared;
      others = removeAttrs defined (lib.attrNames declared);
      asSets = name: map (it: it // { value.${name} = it.value; });
      free = mergeTyped path (lib.head freeform) (lib.concatLists (lib.mapAttrsToList asSets others));
      complain = name: here: { inherit path name; inherit (lib.head here) where; siblings = lib.attrNames declared; };
    in
    {
      config = lib.optionalAttrs (freeform != [ ]) free // lib.mapAttrs (_: result: result.config) results;
      options = lib.mapAttrs (_: result: result.options) results;
      unknown =
        lib.optionals (freeform == [ ]) (lib.mapAttrsToList complain others)
        ++ lib.concatMap (result: result.unknown) (lib.attrValues results);
    };

  # The paths of the options and of their groups.
  paths =
    path: options:
    [ path ] ++ lib.optionals (!isOption options) (lib.concatLists (lib.mapAttrsToList (name: paths (path ++ [ name ])) options));

  explain =
    hint: options:
    { path, name, where, siblings }:
    let
      near = __didYouMean name siblings;
      elsewhere = lib.filter (other: other != [ ] && lib.last other == name) (paths [ ] options);
      fix =
        if lib.hasPrefix "\nhint: did" near then
          near
        else if elsewhere != [ ] && lib.length elsewhere <= 3 then
          "\nhint: did you mean ${lib.concatMapStringsSep " or " (other: "'${showPath other}'") elsewhere}?"
        else
          near + hint (path ++ [ name ]);
    in
    "${where}: there is no option '${showPath (path ++ [ name ])}'${fix}";
in
{
  # `definitions` are further modules as `{ where, value }`, and `prefix` is the path for messages.
  # `hint` gives a line for the path of an unknown option.
  # `unchecked` is `config` without the search for unknown options, which modules must not wait for.
  # `written` has each module's definitions.
  evalModules =
    {
      modules ? [ ],
      definitions ? [ ],
      specialArgs ? { },
      prefix ? [ ],
      hint ? _: "",
    }:
    let
      arguments = { inherit lib; inherit (result) config options; } // specialArgs;
      all = collect arguments (map (value: { where = "a module"; inherit value; }) modules ++ definitions);
      part = name: map (module: { inherit (module) where; value = module.${name}; }) all;
      result = level (lib.concatMap (module: module.freeform) all) prefix (part "options") (part "config");
    in
    {
      inherit (result) options;
      written = map (module: module.config) all;
      config = if result.unknown == [ ] then result.config else throw (explain hint result.options (lib.head result.unknown));
      unchecked = result.config;
    };
}
