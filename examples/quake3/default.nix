# Tests a multiplayer game. Two graphical clients join a server of OpenArena, which is based on Quake 3.
{ pkgs, ... }:
let
  client = {
    environment.systemPackages = [ pkgs.openarena ];
    services.xserver.enable = true;
    # Mesa renders in software here. These settings shorten the time that it spends compiling shaders.
    environment.variables = { GALLIVM_PERF = "nopt"; LP_NATIVE_VECTOR_WIDTH = "128"; };
  };
in
{
  name = "quake3";

  nodes.client1 = client;
  nodes.client2 = client;
  nodes.server = {
    environment.systemPackages = [ pkgs.openarena-server ];
    environment.etc."openarena-server/server.cfg".text = ''
      set sv_timeout 900
      map aggressor
    '';
  };

  testScript = ''
    # A small window, low detail, no sound and a long timeout let the game run on an emulated machine.
    game = """/usr/games/openarena +set cl_renderer opengl1 +set r_fullscreen 0 +set r_mode 0 \
        +set r_picmip 4 +set r_vertexLight 1 +set s_initsound 0 +set cl_timeout 900"""

    start_all()
    server.wait_for_unit("openarena-server")
    for client in client1, client2:
        client.wait_for_x()
        client.succeed(f"systemd-cat {game} +set name {client.name} +connect server &")

    for client in client1, client2:
        client.wait_for_console_text(f"{client.name}.* entered the game", timeout=900)
    for client in client1, client2:
        client.screenshot(client.name)
        t.assertRegex(server.get_console_log(), f"{client.name}.* entered the game")
    t.assertNotIn("ClientDisconnect", server.get_console_log())
  '';
}
