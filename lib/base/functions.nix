# Functions on functions.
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

  # The result of `function arguments`, with an `override` that calls it again with others.
  makeOverridable =
    function: arguments:
    let
      result = function arguments;
      override = changes: makeOverridable function (arguments // toFunction changes arguments);
      overrideAttrs = change: makeOverridable (given: (function given).overrideAttrs change) arguments;
    in
    if isAttrs result then
      result // { inherit override; } // lib.optionalAttrs (result ? overrideAttrs) { inherit overrideAttrs; }
    else
      result;

  # Calls a function, or the one in a file, with `given` and with what else it asks of `scope`.
  callPackageWith =
    scope: source: given:
    let
      function = if isFunction source then source else import source;
      asked = functionArgs function;
      arguments = builtins.intersectAttrs asked scope // given;
      missing = builtins.filter (name: !asked.${name} && !arguments ? ${name}) (builtins.attrNames asked);
      name = builtins.head missing;
    in
    if missing == [ ] then
      makeOverridable function arguments
    else
      throw "${lib.locate name asked "callPackage"}: there is no package '${name}'${__didYouMean name (builtins.attrNames scope)}";
}
