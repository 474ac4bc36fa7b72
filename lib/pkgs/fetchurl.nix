# `pkgs.fetchurl`, which downloads one file from the first URL that works, and checks its hash.
lib:
{
  url ? null,
  urls ? [ ],
  name ? null,
  pname ? null,
  version ? null,
  hash ? "",
  sha256 ? "",
  sha512 ? "",
  sha1 ? "",
  executable ? false,
  meta ? { },
  passthru ? { },
}@arguments:
let
  # Throws an error that starts with the "FILE:LINE" of one of the caller's arguments.
  fail =
    message:
    throw "${lib.locate (lib.head (lib.attrNames arguments ++ [ "" ])) arguments "fetchurl"}: ${message}";

  allUrls = map (lib.replaceStrings [ " " ] [ "%20" ]) (lib.optional (url != null) url ++ urls);
  firstUrl = if allUrls == [ ] then fail "fetchurl needs a 'url' or 'urls'" else lib.head allUrls;
  fileName = baseNameOf (lib.head (builtins.match "([^?#]*).*" firstUrl));

  hashes = lib.filterAttrs (_: value: value != "") {
    inherit
      hash
      sha256
      sha512
      sha1
      ;
  };
  hashAttributes = lib.attrNames hashes;
  hashAttribute =
    if lib.length hashAttributes > 1 then
      fail "fetchurl takes one hash, and has ${lib.concatStringsSep " and " hashAttributes}"
    else
      lib.head hashAttributes;
in
derivation (
  # These attributes are passed on unchanged, because error messages use their positions in the user's file.
  builtins.intersectAttrs {
    url = null;
    urls = null;
    hash = null;
    sha256 = null;
  } arguments
  // {
    name = lib.sanitizeDerivationName (
      if name != null then
        name
      else if pname != null && version != null then
        "${pname}-${version}"
      else
        fileName
    );
    system = "builtin";
    builder = "builtin:fetchurl";
    inherit executable;
    outputHash = if hashAttributes == [ ] then lib.fakeHash else hashes.${hashAttribute};
    outputHashAlgo = if hashAttributes == [ ] || hashAttribute == "hash" then "" else hashAttribute;
    outputHashMode = if executable then "recursive" else "flat";
  }
  // lib.optionalAttrs (url != firstUrl) { url = firstUrl; }
  // lib.optionalAttrs (urls != allUrls) { urls = allUrls; }
)
// passthru
// {
  inherit meta passthru;
}
