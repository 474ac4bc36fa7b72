# Applies variants and replacements to the package set.
#
# A variant, such as `coverage` or `asan`, is a function that changes how a package is built. A
# replacement is another package that takes a package's place. Users select packages for both by
# name, in a test's Nix file or on the command line, and the change applies wherever the package is
# used.
#
# Functions whose names start with `__` are builtins of `store`; see eval/host/src/primitives/.
{
  lib,
  # The variants that `store` provides, by name; see kinds.nix.
  builtInVariants,
  # The settings `variants` and `replacements`, as the user wrote them.
  variants,
  replacements,
  # The "FILE:LINE" of `variants`, for error messages.
  variantsLocation,
  # A replacement is evaluated with a package set in which it does not apply, so that it can refer to
  # the original package. In such a set, this lists the names of the replacements to skip.
  skippedReplacements,
  # Takes a list of names, and returns the package set in which their replacements are skipped.
  pkgsWithout,
}:
let
  # The `variants` and `replacements` that the command line requests. The builtin ignores its argument.
  commandLine = __commandLine null;

  # Turns each form in which a user can write a variant into a set with `packages`, `apply` or both.
  normalise =
    variantName: value:
    let
      where = lib.locate variantName variants variantsLocation;
      variant =
        if lib.isList value then
          { packages = value; }
        else if lib.isFunction value then
          { apply = value; }
        else
          value;
    in
    if
      !lib.isAttrs variant
      ||
        removeAttrs variant [
          "apply"
          "packages"
        ] != { }
    then
      throw "${where}: a variant is a list of names, a function on a package, or a set with both as `packages` and `apply`"
    else if !lib.isList (variant.packages or [ ]) || !lib.all lib.isString (variant.packages or [ ]) then
      throw "${where}: a variant takes the names of packages, such as [ \"libfoo\" ]"
    else
      variant;
  declared = lib.mapAttrs normalise variants;
  variantFunctions =
    builtInVariants
    // lib.mapAttrs (_: variant: variant.apply) (lib.filterAttrs (_: variant: variant ? apply) declared);

  # `commandLine.isOn` is false while `store graph` evaluates the packages without any variant or
  # replacement, to show what those have changed.
  packageNamesByVariant = lib.optionalAttrs commandLine.isOn (
    lib.mapAttrs (
      variantName: _: declared.${variantName}.packages or [ ] ++ commandLine.variants.${variantName} or [ ]
    ) (declared // commandLine.variants)
  );
  activeReplacements = lib.optionalAttrs commandLine.isOn (
    removeAttrs (replacements // commandLine.replacements) skippedReplacements
  );
  selectedNames = lib.unique (
    lib.concatLists (lib.attrValues packageNamesByVariant) ++ lib.attrNames activeReplacements
  );

  # In the following functions, `matches name` says whether a name that the user gave selects the package
  # in question. `__noteAsked names` records the names that the user gave, and `__noteMatched names`
  # records those that selected a package, so that `store` can report the rest. Both return `names != [ ]`.
  variantsSelecting =
    matches:
    lib.filter (variantName: __noteMatched (lib.filter matches packageNamesByVariant.${variantName})) (
      lib.attrNames packageNamesByVariant
    );
  applyVariant =
    package: variantName:
    let
      apply =
        variantFunctions.${variantName}
          or (throw "there is no variant '${variantName}'${__didYouMean variantName (lib.attrNames variantFunctions)}");
      # `__variants` lists the variants that a package already has.
      marked = package.overrideAttrs (old: {
        __variants = toString (lib.toList (old.__variants or [ ]) ++ [ variantName ]);
      });
      result = apply marked;
    in
    if lib.elem variantName (lib.splitString " " (package.__variants or "")) then
      package
    else if !package ? overrideAttrs then
      throw "${package.name} is not built from source, so it can have no variant '${variantName}'"
    else if !lib.isDerivation result then
      throw "${
        lib.locate variantName variants variantsLocation
      }: the variant '${variantName}' has to return a package"
    else
      result;
  applySelectedVariants = matches: package: lib.foldl' applyVariant package (variantsSelecting matches);

  # Evaluates the replacement for the package `name`. `old` is the package that it replaces.
  replacementFor =
    name: old:
    let
      pkgs = pkgsWithout (skippedReplacements ++ [ name ]);
      resolve =
        value:
        if lib.isPath value && lib.hasSuffix ".deb" (toString value) then
          pkgs.localDeb value
        else if lib.isPath value then
          resolve (import value)
        else if lib.isFunction value then
          resolve (
            if lib.functionArgs value == { } then value old else lib.callPackageWith (pkgs // { inherit old; }) value { }
          )
        else if lib.isDerivation value then
          value
        else
          throw "the replacement of '${name}' is of the type ${builtins.typeOf value}, and not a package";
    in
    assert __noteMatched [ name ];
    builtins.addErrorContext
      "while evaluating the replacement of '${name}', which has to use the `pkgs` that it is given"
      (resolve activeReplacements.${name});

  # Returns the name of the Debian source package that a package is built from, or null.
  sourceOf = __debianSourceOf;
  isBuiltFrom = source: name: source != null && sourceOf name == source;

  # Returns `package` with its selected replacement and variants. `plainPackage` is the same derivation,
  # but only the `overrideAttrs` of `package` passes its result through `applyToPackage` again.
  applyToPackage =
    matches: package: plainPackage:
    let
      replacedName = lib.findFirst matches null (lib.attrNames activeReplacements);
    in
    if replacedName != null then
      applySelectedVariants matches (replacementFor replacedName plainPackage)
    else if variantsSelecting matches == [ ] then
      package
    else
      applySelectedVariants matches plainPackage // { inherit (package) overrideAttrs; };
in
rec {
  # Whether any variant or replacement is selected. If not, the package set skips the functions below.
  isActive = __noteAsked selectedNames;

  # Applies the selected variants and replacements to a package from `mkDerivation`. Like
  # `applyToRebuilt`, it takes `package` and then `plainPackage`.
  applyToOwn =
    package:
    applyToPackage (
      name:
      lib.elem name [
        (package.pname or null)
        package.name
        (builtins.parseDrvName package.name).name
      ]
    ) package;
  # Applies the selected variants and replacements to a package from `pkgs.fromSource`, which rebuilds a
  # Debian package. `package.build` compiles the `.deb` files, and its `pname` names the source package.
  applyToRebuilt =
    package: applyToPackage (name: name == package.build.pname || isBuiltFrom package.build.pname name) package;

  # Applies the selected variants and replacements to the Debian package `name`. All packages of one
  # Debian source package change together, because they depend on each other's exact versions.
  # `rebuild` is `fromSource` without variants. A package that is made of `.deb` files has the function
  # `withPackages names`, which installs the named files, and the others only in place of a Debian package
  # that is needed anyway. `asFallback` is a rebuilt package that yields to any other with the same `.deb`.
  applyToDebian =
    rebuild: name: package:
    let
      matches = isBuiltFrom (sourceOf name);
      replacedSiblings = map (sibling: replacementFor sibling (rebuild sibling)) (
        lib.filter matches (lib.attrNames activeReplacements)
      );
      siblingWithDebs = lib.findFirst (sibling: sibling ? withPackages) null replacedSiblings;
    in
    if activeReplacements ? ${name} then
      applySelectedVariants matches (replacementFor name (rebuild name))
    else if siblingWithDebs != null then
      (applySelectedVariants matches siblingWithDebs).withPackages [ name ]
    else if variantsSelecting matches == [ ] then
      package
    else
      (applySelectedVariants matches (rebuild name)).asFallback;

  # A selected Debian package may be installed only as another package's dependency, so that no Nix
  # expression names it. Given a string of store paths, this returns the rebuilt packages to install in
  # place of such dependencies.
  substitutesFor =
    rebuild: contents:
    let
      # The names of the packages that `contents` is built from: `own` from `mkDerivation`, and `debian`.
      usedNames = __namesIn contents;
      selectedDebianNames = lib.filter (name: !lib.elem name usedNames.own && sourceOf name != null) selectedNames;
      # The selected source packages of which `usedNames.debian` or their dependencies install some part.
      installedSources = __debianBrought (map sourceOf selectedDebianNames) usedNames.debian;
      substitute =
        name:
        let
          package = applyToDebian rebuild name null;
        in
        lib.optional (package ? withPackages) (package.withPackages [ ]);
    in
    lib.optionals (isActive && selectedDebianNames != [ ]) (
      lib.concatMap substitute (lib.filter (name: lib.elem (sourceOf name) installedSources) selectedDebianNames)
    );
}
