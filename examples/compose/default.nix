# Tests the services of a Compose file: an API, a worker, PostgreSQL, and a migration that has to finish first. The
# stack starts once, and each case gets its own copy of it. Run it with `store vm examples/compose`, which pulls the
# images `postgres` and `python` from Docker Hub.
{
  name = "compose";
  compose = ./compose.yaml;

  testScript = ''
    start_all()
    api.wait_for_open_port(8000)
    worker.wait_for_job("main")
    # The image does not sync the settings that it writes on its first start, so a power cut could damage them.
    db.succeed("sync")

    def place_order():
        return api.succeed("wget -qO- --post-data= http://api:8000/7")

    def state_command(order):
        return f"wget -qO- http://api:8000/{order}"

    def wait_until_shipped(order):
        api.wait_until_succeeds(f"{state_command(order)} | grep shipped")
  '';

  cases.shipping = ''
    order = place_order()
    assert order == "1", "every case starts with no orders"
    wait_until_shipped(order)
  '';

  cases.partition = ''
    net.partition([worker], [db])
    order = place_order()
    assert api.succeed(f"sleep 2; {state_command(order)}") == "new"
    net.heal()
    wait_until_shipped(order)
  '';

  cases.power-cut = ''
    order = place_order()
    db.crash()
    db.wait_for_job("main")
    wait_until_shipped(order)
  '';
}
