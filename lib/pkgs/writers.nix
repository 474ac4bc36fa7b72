# Derivations that are one script or one text.
{ stdenv, stdenvNoCC }:
let
  run =
    environment: name: attributes: buildCommand:
    environment.mkDerivation (
      attributes
      // {
        inherit name buildCommand;
        passAsFile = attributes.passAsFile or [ ] ++ [ "buildCommand" ];
      }
    );
in
rec {
  runCommand = run stdenvNoCC;
  runCommandCC = run stdenv;

  writeTextFile =
    {
      name,
      text,
      executable ? false,
      destination ? "",
    }:
    runCommand name { inherit text executable destination; passAsFile = [ "text" ]; } ''
      install -D -m "$([ -n "$executable" ] && echo 755 || echo 644)" "$textPath" "$out$destination"
    '';

  writeText = name: text: writeTextFile { inherit name text; };

  writeShellScriptBin =
    name: text:
    writeTextFile {
      inherit name;
      text = "#!/bin/bash\n${import ../base/crlf.nix text}\n";
      executable = true;
      destination = "/bin/${name}";
    };
}
