# Variants and replacements: what becomes of a package that is named, wherever it occurs.
{
  lib,
  # The variants that are always there.
  kinds,
  # As the user has written them.
  variants,
  replacements,
  # Where that is, for messages.
  origin,
  # The names whose replacements are left out, because this is the scope of one of those.
  without,
  # From such names to `pkgs`.
  scopeWithout,
}:
let
  commandLine = __commandLine null;

  read =
    kind: given:
    let
      where = lib.locate kind variants origin;
      it = if lib.isList given then { packages = given; } else if lib.isFunction given then { apply = given; } else given;
    in
    if !lib.isAttrs it || removeAttrs it [ "apply" "packages" ] != { } then
      throw "${where}: a variant is a list of names, a function on a package, or a set with both as `packages` and `apply`"
    else if !lib.isList (it.packages or [ ]) || !lib.all lib.isString (it.packages or [ ]) then
      throw "${where}: a variant takes the names of packages, such as [ \"libfoo\" ]"
    else
      it;
  written = lib.mapAttrs read variants;
  known = kinds // lib.mapAttrs (_: it: it.apply) (lib.filterAttrs (_: it: it ? apply) written);

  named = lib.optionalAttrs commandLine.isOn (
    lib.mapAttrs (kind: _: written.${kind}.packages or [ ] ++ commandLine.variants.${kind} or [ ]) (written // commandLine.variants)
  );
  replaced = lib.optionalAttrs commandLine.isOn (removeAttrs (replacements // commandLine.replacements) without);
  names = lib.unique (lib.concatLists (lib.attrValues named) ++ lib.attrNames replaced);

  # The kinds that name a package, of which `matches` says whether it has a name.
  kindsFor = matches: lib.filter (kind: __noteMatched (lib.filter matches named.${kind})) (lib.attrNames named);
  applyOne =
    package: kind:
    let
      apply = known.${kind} or (throw "there is no variant '${kind}'${__didYouMean kind (lib.attrNames known)}");
      marked = package.overrideAttrs (old: { __variants = toString (lib.toList (old.__variants or [ ]) ++ [ kind ]); });
    in
    if lib.elem kind (lib.splitString " " (package.__variants or "")) then
      package
    else if !package ? overrideAttrs then
      throw "${package.name} is not built from source, so it can have no variant '${kind}'"
    else
      let result = apply marked; in
      if lib.isDerivation result then result else throw "${lib.locate kind variants origin}: the variant '${kind}' has to return a package";
  applyAll = matches: package: lib.foldl' applyOne package (kindsFor matches);

  replacement =
    name: old:
    let
      pkgs = scopeWithout (without ++ [ name ]);
      resolve =
        it:
        if lib.isPath it then
          if lib.hasSuffix ".deb" (toString it) then pkgs.localDeb it else resolve (import it)
        else if lib.isFunction it then
          resolve (if lib.functionArgs it == { } then it old else lib.callPackageWith (pkgs // { inherit old; }) it { })
        else if lib.isDerivation it then
          it
        else
          throw "the replacement of '${name}' is of the type ${builtins.typeOf it}, and not a package";
    in
    assert __noteMatched [ name ];
    builtins.addErrorContext "while evaluating the replacement of '${name}', which has to use the `pkgs` that it is given" (
      resolve replaced.${name}
    );

  sourceOf = __debianSourceOf;
  isFrom = source: name: source != null && sourceOf name == source;
in
rec {
  isActive = __noteAsked names;

  # `package` comes here again when it is overridden, and `plain` is the same but does not.
  vary =
    matches: package: plain:
    let
      name = lib.findFirst matches null (lib.attrNames replaced);
    in
    if name != null then
      applyAll matches (replacement name plain)
    else if kindsFor matches == [ ] then
      package
    else
      applyAll matches plain // { inherit (package) overrideAttrs; };

  own = package: vary (name: lib.elem name [ (package.pname or null) package.name (builtins.parseDrvName package.name).name ]) package;
  rebuilt = package: vary (name: name == package.build.pname || isFrom package.build.pname name) package;

  # A Debian package follows the others of its source package. `rebuild` is a plain `fromSource`.
  debian =
    rebuild: name: package:
    let
      matches = isFrom (sourceOf name);
      others = map (other: replacement other (rebuild other)) (lib.filter matches (lib.attrNames replaced));
      sibling = lib.findFirst (it: it ? withPackages) null others;
    in
    if replaced ? ${name} then
      applyAll matches (replacement name (rebuild name))
    else if sibling != null then
      (applyAll matches sibling).withPackages [ name ]
    else if kindsFor matches == [ ] then
      package
    else
      (applyAll matches (rebuild name)).asFallback;

  # What takes the place of the packages that `contents`, a string, brings along without naming them.
  substitutes =
    rebuild: contents:
    let
      graph = __namesIn contents;
      open = lib.filter (name: !lib.elem name graph.own && sourceOf name != null) names;
      brought = __debianBrought (map sourceOf open) graph.debian;
      substitute =
        name:
        let
          package = debian rebuild name null;
        in
        lib.optional (package ? withPackages) (package.withPackages [ ]);
    in
    lib.optionals (isActive && open != [ ]) (lib.concatMap substitute (lib.filter (name: lib.elem (sourceOf name) brought) open));
}
