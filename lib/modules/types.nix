# The types of options. `check` looks at one value; `merge` makes one value of all definitions.
lib:
let
  inherit (import ./merge.nix lib)
    byName
    mergeEqual
    mergeTyped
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
in
rec {
  raw = plain "any value" (_: true);
  bool = plain "true or false" lib.isBool;
  int = plain "an integer" lib.isInt;
  ints = {
    inherit between;
    positive = plain "a positive integer" (n: lib.isInt n && n > 0);
    unsigned = plain "an integer that is not negative" (n: lib.isInt n && n >= 0);
  };
  port = between 0 65535;
  str = plain "a string" lib.isString // {
    merge = path: definitions: mendCrlf (mergeEqual path definitions);
  };
  strMatching =
    pattern:
    plain "a string that matches ${pattern}" (text: lib.isString text && builtins.match pattern text != null);
  lines = str // {
    merge = _: lib.concatMapStringsSep "\n" (definition: mendCrlf definition.value);
  };
  enum = values: plain "one of ${lib.concatMapStringsSep ", " builtins.toJSON values}" (lib.flip lib.elem values);
  path = plain "a path" (
    value: lib.isPath value || value ? outPath || lib.isString value && lib.hasPrefix "/" value
  );
  package = plain "a package, such as pkgs.curl" (value: lib.isPath value || value ? outPath);

  nullOr = either (plain "null" (value: value == null));

  either = a: b: {
    description = "${a.description} or ${b.description}";
    check = value: a.check value || b.check value;
    merge =
      path: definitions:
      let
        fits = type: lib.all (definition: type.check definition.value) definitions;
      in
      (if fits a then a.merge else if fits b then b.merge else mergeEqual) path definitions;
  };

  listOf = type: {
    description = "a list";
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
    check = lib.isAttrs;
    merge =
      path: definitions:
      lib.mapAttrs (name: mergeTyped (path ++ [ name ]) type) (
        lib.filterAttrs (_: won: won != [ ]) (lib.mapAttrs (_: winners) (byName definitions))
      );
  };

  # Options of its own. Its modules also get the `name` under which it stands.
  submodule = modules: {
    description = "a set of options";
    check = isModule;
    merge =
      prefix: definitions:
      (lib.evalModules {
        inherit prefix definitions;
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
