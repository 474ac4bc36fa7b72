# `lib.types`, the types of options. A type is a set with these attributes:
#
# - `description` completes the sentence "the option takes …".
# - `check value` says whether one value has the type.
# - `merge path definitions` combines all definitions of an option into its value. `path` is the
#   option's name as a list, and each definition is `{ where, value }`, with `where` as "FILE:LINE".
# - `hint value`, which is optional, returns a line of advice for a value that fails the check.
# - `itemType` (of a list), `valueType` (of a set), `alternatives` (of `either`) and `modules` (of a
#   submodule) say what a compound type is made of, for error hints and the option reference.
lib:
let
  inherit (import ./merge.nix lib)
    definitionsByName
    mergeEqual
    mergeTyped
    showPath
    effectiveDefinitions
    ;

  repairCrlf = import ../base/crlf.nix;
  simpleType = description: check: {
    inherit description check;
    merge = mergeEqual;
  };
  isModule = value: lib.isAttrs value || lib.isFunction value || lib.isPath value;
  between =
    low: high:
    simpleType "an integer from ${toString low} to ${toString high}" (n: lib.isInt n && low <= n && n <= high);

  # Extends a type so that a value that is a Nix path has to exist.
  mustExist =
    type:
    type
    // {
      merge =
        path: definitions:
        let
          value = mergeEqual path definitions;
        in
        if lib.isPath value && !builtins.pathExists value then
          throw "${(lib.head definitions).where}: the option '${showPath path}' names ${toString value}, which does not exist"
        else
          value;
    };
in
rec {
  raw = simpleType "any value" (_: true);
  unspecified = anything;
  anything = raw // {
    merge =
      path: definitions:
      let
        isSet = { value, ... }: lib.isAttrs value && !(value ? outPath);
      in
      (if lib.all isSet definitions then (attrsOf anything).merge else mergeEqual) path definitions;
  };
  attrs = simpleType "a set" lib.isAttrs // {
    merge = _: lib.foldl' (all: definition: all // definition.value) { };
  };
  bool = simpleType "true or false" lib.isBool;
  int = simpleType "an integer" lib.isInt;
  ints = {
    inherit between;
    positive = simpleType "a positive integer" (n: lib.isInt n && n > 0);
    unsigned = simpleType "an integer that is not negative" (n: lib.isInt n && n >= 0);
    u8 = between 0 255;
    u16 = between 0 65535;
    u32 = between 0 4294967295;
  };
  port = ints.u16;
  float = simpleType "a floating-point number" lib.isFloat;
  number = simpleType "a number" (n: lib.isInt n || lib.isFloat n);
  str = simpleType "a string" lib.isString // {
    merge = path: definitions: repairCrlf (mergeEqual path definitions);
  };
  nonEmptyStr = addCheck str (text: text != "") // {
    description = "a string that is not empty";
  };
  strMatching =
    pattern:
    simpleType "a string that matches ${pattern}" (
      text: lib.isString text && builtins.match pattern text != null
    );
  separatedString =
    separator:
    str
    // {
      merge = _: lib.concatMapStringsSep separator (definition: repairCrlf definition.value);
    };
  lines = separatedString "\n";
  commas = separatedString ",";
  enum =
    values:
    simpleType "one of ${lib.concatMapStringsSep ", " builtins.toJSON values}" (lib.flip lib.elem values)
    // {
      # The builtin `__didYouMean wrong names` returns a hint that suggests a similar name.
      hint = value: lib.optionalString (lib.isString value) (__didYouMean value (lib.filter lib.isString values));
    };
  path = mustExist (
    simpleType "a path" (
      value: lib.isPath value || value ? outPath || lib.isString value && lib.hasPrefix "/" value
    )
    // {
      hint =
        value:
        lib.optionalString (lib.isString value) "\nhint: a file beside the spec is written ./${lib.removePrefix "./" value}, without quotes";
    }
  );
  package = mustExist (
    simpleType "a package, such as pkgs.curl" (value: lib.isPath value || value ? outPath)
    // {
      hint = value: lib.optionalString (lib.isString value) "\nhint: write pkgs.${value}";
    }
  );

  addCheck = type: check: type // { check = value: type.check value && check value; };
  uniq =
    type:
    type
    // {
      merge =
        path: definitions: type.merge path [ ((lib.head definitions) // { value = mergeEqual path definitions; }) ];
    };
  nullOr = either (simpleType "null" (value: value == null));
  oneOf = types: lib.foldl' either (lib.head types) (lib.tail types);

  either = a: b: {
    description = "${a.description} or ${b.description}";
    alternatives = [
      a
      b
    ];
    check = value: a.check value || b.check value;
    merge =
      path: definitions:
      let
        fits = type: lib.all (definition: type.check definition.value) definitions;
      in
      (
        if fits a then
          a.merge
        else if fits b then
          b.merge
        else
          mergeEqual
      )
        path
        definitions;
  };

  # `coercedTo from convert to` accepts both types, and converts a value of the type `from` to the type `to`.
  coercedTo =
    from: convert: to:
    either from to
    // {
      merge =
        path: definitions:
        mergeTyped path to (
          map (
            definition:
            if from.check definition.value then definition // { value = convert definition.value; } else definition
          ) definitions
        );
    };

  functionTo = type: {
    description = "a function";
    check = lib.isFunction;
    merge =
      path: definitions: argument:
      mergeTyped path type (
        effectiveDefinitions (map (definition: definition // { value = definition.value argument; }) definitions)
      );
  };

  listOf = type: {
    description = "a list";
    itemType = type;
    check = lib.isList;
    merge =
      path:
      lib.concatMap (
        { where, value, ... }:
        lib.concatMap (
          item:
          let
            effective = effectiveDefinitions [
              {
                inherit where;
                value = item;
              }
            ];
          in
          lib.optional (effective != [ ]) (mergeTyped (path ++ [ "*" ]) type effective)
        ) value
      );
  };

  attrsOf = type: {
    description = "a set";
    valueType = type;
    check = lib.isAttrs;
    merge =
      path: definitions:
      lib.mapAttrs (name: mergeTyped (path ++ [ name ]) type) (
        lib.filterAttrs (_: effective: effective != [ ]) (
          lib.mapAttrs (_: effectiveDefinitions) (definitionsByName definitions)
        )
      );
  };

  # Works like `attrsOf`, but finds the attribute names without evaluating their values. As a
  # result, an attribute exists even if its value is an `mkIf` with a false condition.
  lazyAttrsOf =
    type:
    attrsOf type
    // {
      merge =
        path: definitions:
        lib.mapAttrs (name: candidates: mergeTyped (path ++ [ name ]) type (effectiveDefinitions candidates)) (
          definitionsByName definitions
        );
    };

  # The type of a set that has options of its own, which the given modules declare. If the set is
  # the value of `foo.bar`, those modules get `"bar"` as their argument `name`.
  submodule = modules: {
    description = "a set of options";
    modules = lib.toList modules;
    check = isModule;
    merge =
      prefix: definitions:
      (lib.evalModules {
        inherit prefix;
        # In a set without `config`, the attribute `options` sets the submodule's option of that name, and
        # declares nothing. Moving the set under `config` makes `evalModules` read it that way.
        definitions = map (
          definition:
          if definition.value ? options && !(definition.value ? config) then
            definition // { value.config = definition.value; }
          else
            definition
        ) definitions;
        modules = lib.toList modules;
        specialArgs.name = lib.last prefix;
      }).config;
  };

  # The type of an option whose values are modules, which are collected without being evaluated.
  # This type is not in nixpkgs. The option's value can be passed to `evalModules` as `definitions`.
  moduleDefinitions = {
    description = "a module";
    check = isModule;
    merge = _: lib.id;
  };
}
