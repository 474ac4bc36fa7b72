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
  # Takes a name, attributes and a script, and gives what that writes to `$out`.
  runCommand = run stdenvNoCC;
  # The same as `runCommand`, with the compiler.
  runCommandCC = run stdenv;

  # One file, or a folder that has it at `destination`.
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

  # Takes a name and a text, and gives one file.
  writeText = name: text: writeTextFile { inherit name text; };
  # Takes a path and a text, and gives a folder with that file.
  writeTextDir = path: text: writeTextFile { inherit text; name = baseNameOf path; destination = "/${path}"; };

  # The same as `writeText`, and executable.
  writeScript = name: text: writeTextFile { inherit name; text = mendCrlf text; executable = true; };
  # The same as `writeScript`, as `bin/NAME` of a folder.
  writeScriptBin = name: text: writeTextFile { inherit name; text = mendCrlf text; executable = true; destination = "/bin/${name}"; };
  # The same as `writeScript`, for bash.
  writeShellScript = name: text: writeScript name (bash text);
  # The same as `writeScriptBin`, for bash.
  writeShellScriptBin = name: text: writeScriptBin name (bash text);
}
