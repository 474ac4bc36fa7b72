# Installs packages of every origin on one machine. The test in manual/packages.rs writes the other
# Nix files from examples in the manual, and runs publish.sh to create the packages.
{ pkgs, ... }:
{
  imports = [ ./repositories.nix ];
  nodes.server = {
    imports = [ ./local-debs.nix ./python.nix ];
    systemd.enable = false;
    virtualisation.backend = "container";
    environment.systemPackages = [ (import ./greetd.nix { inherit pkgs; }) ];
  };
  testScript = ''
    with subtest("local packages"):
        t.assertEqual(server.succeed("server; libserver"), "server\nlibserver\n")

    with subtest("a package and its dependencies come from three repositories"):
        t.assertEqual(server.succeed("vendor-server; other-tool; folder-tool"), "vendor-server\nother-tool\nfolder-tool\n")

    with subtest("Python's packages"):
        t.assertEqual(server.succeed("python -c 'import answer; print(answer.VALUE)'"), "42\n")

    with subtest("a package of one's own has its flags and its buildInputs, but no build tools"):
        t.assertRegex(server.succeed("greetd"), r"^zlib 1\.")
        server.succeed("test -e /usr/include/zlib.h", "test ! -e /usr/bin/cmake")
  '';
}
