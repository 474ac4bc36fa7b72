# `<nix/fetchurl.nix>`, with which package sets download their first tools. Every attribute below
# enters the derivation's path, so each must be exactly what Nix passes.
{
  url,
  name ? baseNameOf (toString url),
  hash ? "",
  sha512 ? "",
  sha256 ? "",
  sha1 ? "",
  md5 ? "",
  outputHash ? null,
  outputHashAlgo ? null,
  executable ? false,
  unpack ? false,
  impure ? false,
  system ? "",
}@given:
let
  offer = algorithm: digest: if digest == "" then [ ] else [ { inherit algorithm digest; } ];
  preferred = builtins.head (
    offer "" hash
    ++ offer "sha512" sha512
    ++ offer "sha1" sha1
    ++ offer "md5" md5
    ++ [
      {
        algorithm = "sha256";
        digest = sha256;
      }
    ]
  );
in
derivation {
  inherit name url;
  inherit executable unpack;
  urls = [ url ];
  system = "builtin";
  builder = "builtin:fetchurl";
  outputHash = given.outputHash or preferred.digest;
  outputHashAlgo = given.outputHashAlgo or preferred.algorithm;
  outputHashMode = if executable || unpack then "recursive" else "flat";
  preferLocalBuild = true;
  impureEnvVars = "http_proxy https_proxy ftp_proxy all_proxy no_proxy";
  ${if impure then "__impure" else null} = true;
}
