# Helpers of `pkgs` that create a derivation from one script or one text, as in nixpkgs.
{ stdenv, stdenvNoCC }:
let
  repairCrlf = import ../base/crlf.nix;
  withBashShebang = text: "#!/bin/bash\n${text}\n";

  runCommandIn =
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
  # Takes a name, a set of derivation attributes and a bash script. Returns a derivation whose output is what the script writes to `$out`.
  runCommand = runCommandIn stdenvNoCC;
  # Works like `runCommand`, with a C and C++ compiler available.
  runCommandCC = runCommandIn stdenv;

  # Writes `text` to a file in the store. With `destination`, the result is a directory that has the file at that path.
  writeTextFile =
    {
      name,
      text,
      executable ? false,
      destination ? "",
    }:
    runCommand name
      {
        inherit text executable destination;
        passAsFile = [ "text" ];
        preferLocalBuild = true;
      }
      ''
        install -D -m "$([ -n "$executable" ] && echo 755 || echo 644)" "$textPath" "$out$destination"
      '';

  # Takes a name and a text, and writes the text to a file in the store.
  writeText = name: text: writeTextFile { inherit name text; };
  # Takes a relative path and a text, and creates a directory that has the text in a file at that path.
  writeTextDir =
    path: text:
    writeTextFile {
      inherit text;
      name = baseNameOf path;
      destination = "/${path}";
    };

  # Takes a name and a text, and writes the text to an executable file in the store.
  writeScript =
    name: text:
    writeTextFile {
      inherit name;
      text = repairCrlf text;
      executable = true;
    };
  # Takes a name and a text, and creates a package that has the text as the executable `bin/NAME`.
  writeScriptBin =
    name: text:
    writeTextFile {
      inherit name;
      text = repairCrlf text;
      executable = true;
      destination = "/bin/${name}";
    };
  # Takes a name and bash commands, and writes them to an executable script in the store.
  writeShellScript = name: text: writeScript name (withBashShebang text);
  # Takes a name and bash commands, and creates a package that has them as the script `bin/NAME`.
  writeShellScriptBin = name: text: writeScriptBin name (withBashShebang text);
}
