# The module system, which merges a list of modules into one configuration, as in NixOS.
#
# A declaration is an `mkOption` under a module's `options`. A definition is a value that a module
# assigns to an option. Both are passed around as `{ where, value }`, in which `where` is "FILE:LINE"
# for error messages. A `path` is the name of an option as a list, such as [ "users" "groups" ].
lib:
let
  inherit (import ./merge.nix lib)
    definitionsByName
    effectiveDefinitions
    mergeTyped
    showPath
    showValue
    ;

  loadModules = import ./load.nix lib;

  isOption = value: value._type or null == "option";

  # Unwraps `mkIf`, `mkMerge` and `mkOverride` from a definition that is a set. Returns a list of
  # `{ where, value, wrappers }`, in which `value` is a plain set, and `wrappers` are the functions
  # that have to wrap each of its attributes instead. The attributes' names can then be read without
  # evaluating a condition, which may itself depend on the configuration.
  unwrapProperties =
    path:
    { where, value, ... }:
    let
      unwrap = value: unwrapProperties path { inherit where value; };
      unwrapWith = wrapper: map (set: set // { wrappers = set.wrappers ++ [ wrapper ]; }) (unwrap value.content);
      property = value._type or null;
    in
    if property == "merge" then
      lib.concatMap unwrap value.contents
    else if property == "if" then
      unwrapWith (lib.mkIf value.condition)
    else if property == "override" then
      unwrapWith (lib.mkOverride value.priority)
    else if lib.isAttrs value then
      [
        {
          inherit where value;
          wrappers = [ ];
        }
      ]
    else
      throw "${where}: '${showPath path}' takes a set of options, not ${showValue value}";

  # Given the definitions of a group of options, returns the definitions of each attribute in the group.
  childDefinitions =
    path: definitions:
    let
      rewrap = set: child: child // { value = lib.pipe child.value set.wrappers; };
      childrenOf = set: lib.mapAttrs (_: map (rewrap set)) (definitionsByName [ set ]);
    in
    builtins.zipAttrsWith (_: lib.concatLists) (
      map childrenOf (lib.concatMap (unwrapProperties path) definitions)
    );

  # Returns an option as modules see it in their argument `options`: its declaration, plus its `value`,
  # `isDefined`, and `where` it was set. `where` is null if the option only has its default.
  evalOption =
    path: errorPrefix: declarations: definitions:
    let
      declaredAt = (lib.head declarations).where;
      declaration = (lib.head declarations).value;
      default = lib.optional (declaration ? default) {
        where = declaredAt;
        value = lib.mkOptionDefault declaration.default;
      };
      effective = effectiveDefinitions (default ++ definitions);
      explicit = effectiveDefinitions definitions;
    in
    declaration
    // {
      isDefined = effective != [ ];
      where = if explicit == [ ] then null else (lib.last explicit).where;
      value =
        if lib.length declarations > 1 then
          throw "${(lib.last declarations).where}: the option '${showPath path}' is declared twice; also at ${declaredAt}"
        else if effective == [ ] then
          throw "${errorPrefix}the option '${showPath path}' needs a value"
        else if declaration.readOnly or false && declaration ? default && explicit != [ ] then
          throw "${(lib.last explicit).where}: the option '${showPath path}' can only be read"
        else
          (declaration.apply or lib.id) (mergeTyped path declaration.type effective);
    };

  # Evaluates the group of options at `path`. Returns their `config` and `options`, and in `unknown`
  # the definitions that match no declaration. If `freeformTypes` is not empty, such definitions are
  # merged with its first type instead.
  evalGroup =
    freeformTypes: path: declarations: definitions:
    let
      declared = definitionsByName declarations;
      defined = childDefinitions path definitions;
      errorPrefix = lib.optionalString (definitions != [ ]) "${(lib.last definitions).where}: ";
      children = lib.mapAttrs (
        name: childDeclarations:
        if lib.any (declaration: isOption declaration.value) childDeclarations then
          rec {
            options = evalOption (path ++ [ name ]) errorPrefix childDeclarations (defined.${name} or [ ]);
            config = options.value;
            # Setting a read-only option has to fail even if no module reads the option, so it is forced here.
            unknown = if options.readOnly or false && defined ? ${name} then builtins.seq config [ ] else [ ];
          }
        else
          evalGroup [ ] (path ++ [ name ]) childDeclarations (defined.${name} or [ ])
      ) declared;

      undeclared = removeAttrs defined (lib.attrNames declared);
      nestUnderName = name: map (definition: definition // { value.${name} = definition.value; });
      freeformConfig = mergeTyped path (lib.head freeformTypes) (
        lib.concatLists (lib.mapAttrsToList nestUnderName undeclared)
      );
      describeUnknown = name: unknownDefinitions: {
        inherit path name;
        inherit (lib.head unknownDefinitions) where;
        siblings = lib.attrNames declared;
      };
    in
    {
      config =
        lib.optionalAttrs (freeformTypes != [ ]) freeformConfig // lib.mapAttrs (_: child: child.config) children;
      options = lib.mapAttrs (_: child: child.options) children;
      unknown =
        lib.optionals (freeformTypes == [ ]) (lib.mapAttrsToList describeUnknown undeclared)
        ++ lib.concatMap (child: child.unknown) (lib.attrValues children);
    };

  # Lists the paths of all options and groups of options, from `path` down.
  allPaths =
    path: options:
    [ path ]
    ++ lib.optionals (!isOption options) (
      lib.concatLists (lib.mapAttrsToList (name: allPaths (path ++ [ name ])) options)
    );

  # The message suggests a sibling with a similar name, or else an option of the same name in another group.
  unknownOptionMessage =
    hint: options:
    {
      path,
      name,
      where,
      siblings,
    }:
    let
      # The builtin `__didYouMean` returns "\nhint: did you mean …" if a name is similar. Otherwise it
      # returns a hint that lists all the names, or "".
      siblingHint = __didYouMean name siblings;
      sameNameElsewhere = lib.filter (other: other != [ ] && lib.last other == name) (allPaths [ ] options);
      suggestion =
        if lib.hasPrefix "\nhint: did" siblingHint then
          siblingHint
        else if sameNameElsewhere != [ ] && lib.length sameNameElsewhere <= 3 then
          "\nhint: did you mean ${lib.concatMapStringsSep " or " (other: "'${showPath other}'") sameNameElsewhere}?"
        else
          siblingHint + hint (path ++ [ name ]);
    in
    "${where}: there is no option '${showPath (path ++ [ name ])}'${suggestion}";
in
{
  # Merges the list `modules` into one configuration, as in NixOS. The argument `definitions` lists
  # more modules, each as `{ where, value }`, where `where` names the module in error messages.
  # `prefix` is a list of names that error messages put before an option's path. `hint` takes the
  # path of an unknown option, as a list of names, and returns text to append to the error. The
  # result has `config`, `options`, `unchecked` and `written`. `unchecked` is `config` without the
  # check for unknown options, which avoids an infinite recursion if two evaluations read each
  # other's results. `written` has the option values that each module sets, before they are merged.
  evalModules =
    {
      modules ? [ ],
      definitions ? [ ],
      specialArgs ? { },
      prefix ? [ ],
      hint ? _: "",
    }:
    let
      arguments = {
        inherit lib;
        inherit (result) config options;
      }
      // specialArgs;
      loaded = loadModules arguments (
        map (value: {
          where = "a module";
          inherit value;
        }) modules
        ++ definitions
      );
      fromEachModule =
        name:
        map (module: {
          inherit (module) where;
          value = module.${name};
        }) loaded;
      freeformTypes = lib.concatMap (module: module.freeformTypes) loaded;
      result = evalGroup freeformTypes prefix (fromEachModule "options") (fromEachModule "config");
    in
    {
      inherit (result) options;
      written = map (module: module.config) loaded;
      config =
        if result.unknown == [ ] then
          result.config
        else
          throw (unknownOptionMessage hint result.options (lib.head result.unknown));
      unchecked = result.config;
    };
}
