# Loads modules and everything that they import, for the module system.
#
# Users write a module as a set, a function or a path. This file turns each into
# `{ key, where, imports, options, config, freeformTypes }`. `key` identifies the module, so that a file
# that is imported twice is loaded once. `where` is "FILE:LINE", for error messages. It comes from
# `lib.locate name set fallback`, which returns the position of an attribute, or else `fallback`.
# `freeformTypes` is a list that holds the module's `freeformType`, if it has one.
lib:
let
  inherit (import ./merge.nix lib) showValue;

  # Calls a module that is a function. An argument that is not in `arguments` comes from `_module.args`.
  callModule =
    arguments: where: module:
    let
      formals = lib.functionArgs module;
      fromModuleArgs =
        name: _:
        arguments.config._module.args.${name}
          or (throw "${lib.locate name formals where}: a module has no argument '${name}', only ${lib.concatStringsSep ", " (lib.attrNames arguments)}");
      missing = lib.filterAttrs (name: hasDefault: !hasDefault && !arguments ? ${name}) formals;
      available = lib.mapAttrs fromModuleArgs missing // arguments;
    in
    # The builtin `__takesOtherArguments` is false only for a function whose set pattern lacks `...`.
    module (if __takesOtherArguments module then available else builtins.intersectAttrs formals available);

  loadModule =
    arguments: key: where: module:
    let
      # Without `config` or `options`, all of a module's other attributes are definitions.
      hasSections = module ? config || module ? options;
      otherAttributes = removeAttrs module [
        "imports"
        "options"
        "config"
        "freeformType"
        "_file"
        "_class"
      ];
      misplaced = lib.attrNames (removeAttrs otherAttributes [ "meta" ]);
    in
    if lib.isPath module && !builtins.pathExists module then
      throw "${where}: the module ${toString module} does not exist"
    else if lib.isPath module then
      loadModule arguments (toString module) (toString module) (import module)
    else if lib.isFunction module then
      loadModule arguments key where (callModule arguments where module)
    else if !lib.isAttrs module then
      throw "${where}: a module is a set, a function or a path, not ${showValue module}"
    else if hasSections && misplaced != [ ] then
      throw "${
        lib.locate (lib.head misplaced) module where
      }: beside 'options' or 'config', '${lib.head misplaced}' belongs inside 'config'"
    else if !lib.isList (module.imports or [ ]) then
      throw "${lib.locate "imports" module where}: 'imports' takes a list, not ${showValue module.imports}"
    else
      {
        inherit key where;
        imports = map (value: {
          where = lib.locate "imports" module where;
          inherit value;
        }) (module.imports or [ ]);
        options = module.options or { };
        config = if hasSections then module.config or { } else otherAttributes;
        freeformTypes = lib.optional (module ? freeformType) module.freeformType;
      };
in
# `arguments` are passed to the modules that are functions. Each of `modules` is `{ where, value }`.
arguments: modules:
let
  loadAll =
    parentKey:
    lib.imap0 (index: { where, value, ... }: loadModule arguments "${parentKey}:${toString index}" where value);
in
builtins.genericClosure {
  startSet = loadAll "" modules;
  operator = { key, imports, ... }: loadAll key imports;
}
