# From modules as they are written to `{ key, where, imports, options, config, freeform }`, in which
# `key` tells them apart.
lib:
let
  inherit (import ./merge.nix lib) showValue;

  call =
    arguments: where: module:
    let
      asked = lib.functionArgs module;
      further =
        name: _:
        arguments.config._module.args.${name} or (throw "${lib.locate name asked where}: a module has no argument '${name}', only ${
          lib.concatStringsSep ", " (lib.attrNames arguments)
        }");
      missing = lib.filterAttrs (name: optional: !optional && !arguments ? ${name}) asked;
      all = lib.mapAttrs further missing // arguments;
    in
    module (if __takesOtherArguments module then all else builtins.intersectAttrs asked all);

  load =
    arguments: key: where: module:
    let
      isSplit = module ? config || module ? options;
      rest = removeAttrs module [ "imports" "options" "config" "freeformType" "_file" "_class" ];
      stray = lib.attrNames (removeAttrs rest [ "meta" ]);
    in
    if lib.isPath module && !builtins.pathExists module then
      throw "${where}: the module ${toString module} does not exist"
    else if lib.isPath module then
      load arguments (toString module) (toString module) (import module)
    else if lib.isFunction module then
      load arguments key where (call arguments where module)
    else if !lib.isAttrs module then
      throw "${where}: a module is a set, a function or a path, not ${showValue module}"
    else if isSplit && stray != [ ] then
      throw "${lib.locate (lib.head stray) module where}: beside 'options' or 'config', '${lib.head stray}' belongs inside 'config'"
    else if !lib.isList (module.imports or [ ]) then
      throw "${lib.locate "imports" module where}: 'imports' takes a list, not ${showValue module.imports}"
    else
      {
        inherit key where;
        imports = map (value: { where = lib.locate "imports" module where; inherit value; }) (module.imports or [ ]);
        options = module.options or { };
        config = if isSplit then module.config or { } else rest;
        freeform = lib.optional (module ? freeformType) module.freeformType;
      };
in
# The modules with all that they import. A file counts once.
arguments: definitions:
let
  loadAll = parent: lib.imap0 (n: { where, value, ... }: load arguments "${parent}:${toString n}" where value);
in
builtins.genericClosure {
  startSet = loadAll "" definitions;
  operator = { key, imports, ... }: loadAll key imports;
}
