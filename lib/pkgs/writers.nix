# Derivations that are one script or one text.
{ stdenv, stdenvNoCC }:
let
  mendCrlf = import ../base/crlf.nix;
  bash = text: "#!/bin/bash\n${text}\n";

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
    runCommand name { inherit text executable destination; passAsFile = [ "text" ]; preferLocalBuild = true; } ''
      install -D -m "$([ -n "$executable" ] && echo 755 || echo 644)" "$textPath" "$out$destination"
    '';

  writeText = name: text: writeTextFile { inherit name text; };
  writeTextDir = path: text: writeTextFile { inherit text; name = baseNameOf path; destination = "/${path}"; };

  writeScript = name: text: writeTextFile { inherit name; text = mendCrlf text; executable = true; };
  writeScriptBin = name: text: writeTextFile { inherit name; text = mendCrlf text; executable = true; destination = "/bin/${name}"; };
  writeShellScript = name: text: writeScript name (bash text);
  writeShellScriptBin = name: text: writeScriptBin name (bash text);
}
