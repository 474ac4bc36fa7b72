# The part of `lib` that tests types, and that calls, combines and overrides functions.
lib: rec {
  inherit (builtins)
    isAttrs
    isBool
    isFloat
    isInt
    isList
    isPath
    isString
    ;

  id = value: value;
  const = value: _: value;
  flip =
    function: a: b:
    function b a;
  pipe = builtins.foldl' (value: function: function value);
  fix =
    function:
    let
      result = function result;
    in
    result;
  isFunction = value: builtins.isFunction value || value ? __functor;
  functionArgs =
    function:
    if function ? __functor then
      function.__functionArgs or (functionArgs (function.__functor function))
    else
      builtins.functionArgs function;
  toFunction = value: if isFunction value then value else _: value;

  # Returns the result of `function arguments`, with an added function `override` that repeats the call with changed arguments.
  makeOverridable =
    function: arguments:
    let
      result = function arguments;
      override = changes: makeOverridable function (arguments // toFunction changes arguments);
      overrideAttrs =
        change: makeOverridable (newArguments: (function newArguments).overrideAttrs change) arguments;
    in
    if isAttrs result then
      result // { inherit override; } // lib.optionalAttrs (result ? overrideAttrs) { inherit overrideAttrs; }
    else
      result;

  # Takes a set of packages, a function or a file that holds one, and a set of arguments. Calls the function with those
  # arguments, and takes the other arguments that it declares from the set of packages.
  callPackageWith =
    scope: source: overrides:
    let
      function = if isFunction source then source else import source;
      formals = functionArgs function;
      arguments = builtins.intersectAttrs formals scope // overrides;
      missing = builtins.filter (name: !formals.${name} && !arguments ? ${name}) (builtins.attrNames formals);
      name = builtins.head missing;
    in
    if missing == [ ] then
      makeOverridable function arguments
    else
      throw "${
        lib.locate name formals "callPackage"
      }: there is no package '${name}'${__didYouMean name (builtins.attrNames scope)}";
}
