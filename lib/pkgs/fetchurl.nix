# `pkgs.fetchurl`: one file, from the first URL that answers, with a fixed hash.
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
}@given:
let
  problem = text: throw "${lib.locate (lib.head (lib.attrNames given ++ [ "" ])) given "fetchurl"}: ${text}";

  all = map (lib.replaceStrings [ " " ] [ "%20" ]) (lib.optional (url != null) url ++ urls);
  first = if all == [ ] then problem "fetchurl needs a 'url' or 'urls'" else lib.head all;
  file = baseNameOf (lib.head (builtins.match "([^?#]*).*" first));

  hashes = lib.filterAttrs (_: value: value != "") { inherit hash sha256 sha512 sha1; };
  kinds = lib.attrNames hashes;
  kind = if lib.length kinds > 1 then problem "fetchurl takes one hash, and has ${lib.concatStringsSep " and " kinds}" else lib.head kinds;
in
derivation (
  # These keep their positions, which say where the download is written.
  builtins.intersectAttrs { url = null; urls = null; hash = null; sha256 = null; } given
  // {
    name = lib.sanitizeDerivationName (
      if name != null then name else if pname != null && version != null then "${pname}-${version}" else file
    );
    system = "builtin";
    builder = "builtin:fetchurl";
    inherit executable;
    outputHash = if kinds == [ ] then lib.fakeHash else hashes.${kind};
    outputHashAlgo = if kinds == [ ] || kind == "hash" then "" else kind;
    outputHashMode = if executable then "recursive" else "flat";
  }
  // lib.optionalAttrs (url != first) { url = first; }
  // lib.optionalAttrs (urls != all) { urls = all; }
)
// passthru
// { inherit meta passthru; }
