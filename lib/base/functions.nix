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

  # `makeOverridable function arguments` returns the result of `function arguments`. If that result
  # is a set, it gets a function `override`, which repeats the call with changed arguments.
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

  # `callPackageWith packages function arguments` calls `function` with the set `arguments`. Each
  # other argument that the function declares is taken from the set `packages`. `function` may also
  # be the path of a file that holds a function.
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
      # `lib.locate` returns the "FILE:LINE" of the argument. The builtin `__didYouMean` suggests similar names.
      throw "${
        lib.locate name formals "callPackage"
      }: there is no package '${name}'${__didYouMean name (builtins.attrNames scope)}";
}
