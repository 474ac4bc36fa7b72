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

  # A module as `{ key, where, imports, options, config }`. `key` tells modules apart.
  load =
    arguments: key: where: module:
    let
      missing = lib.filter (name: !arguments ? ${name}) (
        lib.attrNames (lib.filterAttrs (_: optional: !optional) (lib.functionArgs module))
      );
      name = lib.head missing;
      isSplit = module ? config || module ? options;
      rest = removeAttrs module [ "imports" "options" "config" ];
      stray = lib.head (lib.attrNames rest);
    in
    if lib.isPath module then
      load arguments (toString module) (toString module) (import module)
    else if lib.isFunction module then
      if missing == [ ] then
        load arguments key where (module arguments)
      else
        throw "${lib.locate name (lib.functionArgs module) where}: a module has no argument '${name}', only ${lib.concatStringsSep ", " (lib.attrNames arguments)}"
    else if !lib.isAttrs module then
      throw "${where}: a module is a set, a function or a path, not ${showValue module}"
    else if isSplit && rest != { } then
      throw "${lib.locate stray module where}: beside 'options' or 'config', '${stray}' belongs inside 'config'"
    else
      {
        inherit key where;
        imports = module.imports or [ ];
        options = module.options or { };
        config = module.config or rest;
      };

  # The modules with all that they import. A file counts once.
  collect =
    arguments: definitions:
    let
      loadAll = parent: lib.imap0 (n: { where, value, ... }: load arguments "${parent}:${toString n}" where value);
    in
    builtins.genericClosure {
      startSet = loadAll "" definitions;
      operator = { key, where, imports, ... }: loadAll key (map (value: { inherit where value; }) imports);
    };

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

  optionValue =
    path: near: declarations: definitions:
    let
      inherit (lib.head declarations) where value;
      default = lib.optional (value ? default) { inherit where; value = lib.mkOptionDefault value.default; };
      won = winners (default ++ definitions);
    in
    if lib.length declarations > 1 then
      throw "the option '${showPath path}' is declared twice: ${lib.concatMapStringsSep " and " (d: d.where) declarations}"
    else if won == [ ] then
      throw "${near}the option '${showPath path}' needs a value"
    else
      mergeTyped path value.type won;

  # The configuration below `path`, and a message for each definition that has no option.
  level =
    path: declarations: definitions:
    let
      declared = byName declarations;
      defined = children path definitions;
      near = lib.optionalString (definitions != [ ]) "${(lib.last definitions).where}: ";
      results = lib.mapAttrs (
        name: here:
        if lib.any (declaration: isOption declaration.value) here then
          { config = optionValue (path ++ [ name ]) near here (defined.${name} or [ ]); unknown = [ ]; }
        else
          level (path ++ [ name ]) here (defined.${name} or [ ])
      ) declared;
      complain =
        name: here:
        "${(lib.head here).where}: there is no option '${showPath (path ++ [ name ])}'${__didYouMean name (lib.attrNames declared)}";
    in
    {
      config = lib.mapAttrs (_: result: result.config) results;
      unknown =
        lib.mapAttrsToList complain (removeAttrs defined (lib.attrNames declared))
        ++ lib.concatMap (result: result.unknown) (lib.attrValues results);
    };
in
{
  # `definitions` are further modules as `{ where, value }`, and `prefix` is the path for messages.
  # `unchecked` is `config` without the search for unknown options, which modules must not wait for.
  evalModules =
    {
      modules ? [ ],
      definitions ? [ ],
      specialArgs ? { },
      prefix ? [ ],
    }:
    let
      arguments = { inherit lib; inherit (result) config; } // specialArgs;
      all = collect arguments (map (value: { where = "a module"; inherit value; }) modules ++ definitions);
      part = name: map (module: { inherit (module) where; value = module.${name}; }) all;
      result = level prefix (part "options") (part "config");
    in
    {
      config = if result.unknown == [ ] then result.config else throw (lib.head result.unknown);
      unchecked = result.config;
    };
}
