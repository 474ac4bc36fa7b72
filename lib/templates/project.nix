# A test that builds this project from its lock file, and starts it on a machine. Run the test with `store vm`, or
# open a Python prompt with `store vm -i`.
{ pkgs, ... }:
let
  app = pkgs.FUNCTION {
    name = "NAME";
    SOURCE = ./.;
  };
in
{
  nodes.machine = {
    systemd.enable = false;
    environment.systemPackages = [ app pkgs.curl ];
    # This program runs in the background. Add its arguments to the list.
    jobs.app.exec = [ "${app}/bin/COMMAND" ];
  };

  testScript = ''
    machine.start()
    machine.sleep(5)
    # This fails if the program has exited with an error. For a server, check what it does instead:
    #   machine.wait_for_open_port(8080)
    #   machine.succeed("curl -sSf http://localhost:8080/")
    machine.wait_for_job("app")
  '';
}
