# The types of options. `check` looks at one value; `merge` makes one value of all definitions; `hint`
# may give a line for a value that does not fit.
lib:
let
  inherit (import ./merge.nix lib)
    byName
    mergeEqual
    mergeTyped
    showPath
    winners
    ;

  mendCrlf = import ../base/crlf.nix;
  plain = description: check: {
    inherit description check;
    merge = mergeEqual;
  };
  isModule = value: lib.isAttrs value || lib.isFunction value || lib.isPath value;
  between =
    low: high:
    plain "an integer from ${toString low} to ${toString high}" (n: lib.isInt n && low <= n && n <= high);

  # One that may be a path of the user's, which then has to exist.
  existing =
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
  raw = plain "any value" (_: true);
  unspecified = anything;
  anything = raw // {
    merge =
      path: definitions:
      let
        isSet = { value, ... }: lib.isAttrs value && !(value ? outPath);
      in
      (if lib.all isSet definitions then (attrsOf anything).merge else mergeEqual) path definitions;
  };
  attrs = plain "a set" lib.isAttrs // {
    merge = _: lib.foldl' (all: definition: all // definition.value) { };
  };
  bool = plain "true or false" lib.isBool;
  int = plain "an integer" lib.isInt;
  ints = {
    inherit between;
    positive = plain "a positive integer" (n: lib.isInt n && n > 0);
    unsigned = plain "an integer that is not negative" (n: lib.isInt n && n >= 0);
    u8 = between 0 255;
    u16 = between 0 65535;
    u32 = between 0 4294967295;
  };
  port = ints.u16;
  float = plain "a number with a point" lib.isFloat;
  number = plain "a number" (n: lib.isInt n || lib.isFloat n);
  str = plain "a string" lib.isString // {
    merge = path: definitions: mendCrlf (mergeEqual path definitions);
  };
  nonEmptyStr = addCheck str (text: text != "") // { description = "a string that is not empty"; };
  strMatching =
    pattern:
    plain "a string that matches ${pattern}" (text: lib.isString text && builtins.match pattern text != null);
  separatedString = separator: str // {
    merge = _: lib.concatMapStringsSep separator (definition: mendCrlf definition.value);
  };
  lines = separatedString "\n";
  commas = separatedString ",";
  enum = values: plain "one of ${lib.concatMapStringsSep ", " builtins.toJSON values}" (lib.flip lib.elem values) // {
    hint = value: lib.optionalString (lib.isString value) (__didYouMean value (lib.filter lib.isString values));
  };
  path = existing (
    plain "a path" (value: lib.isPath value || value ? outPath || lib.isString value && lib.hasPrefix "/" value)
    // {
      hint = value: lib.optionalString (lib.isString value) "\nhint: a file beside the spec is written ./${lib.removePrefix "./" value}, without quotes";
    }
  );
  package = existing (
    plain "a package, such as pkgs.curl" (value: lib.isPath value || value ? outPath)
    // {
      hint = value: lib.optionalString (lib.isString value) "\nhint: write pkgs.${value}";
    }
  );

  addCheck = type: check: type // { check = value: type.check value && check value; };
  uniq = type: type // { merge = path: definitions: type.merge path [ ((lib.head definitions) // { value = mergeEqual path definitions; }) ]; };
  nullOr = either (plain "null" (value: value == null));
  oneOf = types: lib.foldl' either (lib.head types) (lib.tail types);

  either = a: b: {
    description = "${a.description} or ${b.description}";
    members = [ a b ];
    check = value: a.check value || b.check value;
    merge =
      path: definitions:
      let
        fits = type: lib.all (definition: type.check definition.value) definitions;
      in
      (if fits a then a.merge else if fits b then b.merge else mergeEqual) path definitions;
  };

  # A value of the type `from` is made one of the type `to` first.
  coercedTo =
    from: convert: to:
    either from to
    // {
      merge =
        path: definitions:
        mergeTyped path to (map (it: if from.check it.value then it // { value = convert it.value; } else it) definitions);
    };

  functionTo = type: {
    description = "a function";
    check = lib.isFunction;
    merge =
      path: definitions: argument:
      mergeTyped path type (winners (map (it: it // { value = it.value argument; }) definitions));
  };

  listOf = type: {
    description = "a list";
    item = type;
    check = lib.isList;
    merge =
      path:
      lib.concatMap (
        { where, value, ... }:
        lib.concatMap (
          item:
          let
            won = winners [ { inherit where; value = item; } ];
          in
          lib.optional (won != [ ]) (mergeTyped (path ++ [ "*" ]) type won)
        ) value
      );
  };

  attrsOf = type: {
    description = "a set";
    value = type;
    check = lib.isAttrs;
    merge =
      path: definitions:
      lib.mapAttrs (name: mergeTyped (path ++ [ name ]) type) (
        lib.filterAttrs (_: won: won != [ ]) (lib.mapAttrs (_: winners) (byName definitions))
      );
  };

  # Its names are known without looking at any value, so none can be left out with `mkIf`.
  lazyAttrsOf = type: attrsOf type // {
    merge = path: definitions: lib.mapAttrs (name: all: mergeTyped (path ++ [ name ]) type (winners all)) (byName definitions);
  };

  # Options of its own. Its modules also get the `name` under which it stands.
  submodule = modules: {
    description = "a set of options";
    modules = lib.toList modules;
    check = isModule;
    merge =
      prefix: definitions:
      (lib.evalModules {
        inherit prefix;
        # A set gives values, so an option may be called `options`.
        definitions = map (
          it: if it.value ? options && !(it.value ? config) then it // { value.config = it.value; } else it
        ) definitions;
        modules = lib.toList modules;
        specialArgs.name = lib.last prefix;
      }).config;
  };

  # Modules to be evaluated elsewhere. The value is what `evalModules` takes as `definitions`.
  moduleDefinitions = {
    description = "a module";
    check = isModule;
    merge = _: lib.id;
  };
}
