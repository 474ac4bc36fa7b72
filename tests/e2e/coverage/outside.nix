# Measures the coverage of a Go and a Rust program that outside.rs has compiled and instrumented itself.
{
  nodes.machine = {
    systemd.enable = false;
    coverage.objects = [ ./bin/server ./bin/tool ];
    jobs.server.exec = [ "${./bin/server}" ];
    jobs.tool.exec = [ "${./bin/tool}" "wait" ];
  };
  testScript = ''
    def ping():
        machine.succeed("touch /run/ping; while [ -e /run/ping ]; do sleep 0.1; done")

    ping()
    machine.succeed("${./bin/server} hello; ${./bin/tool} a b")
  '';
  cases.again = "ping()";
  cases.killed = "ping(); machine.kill_job('server', 'KILL')";
}
