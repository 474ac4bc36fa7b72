{
  compose = ./compose.yaml;
  nodes.client.systemd.enable = false;
  nodes.cache.image.environment.SIZE = "large";

  testScript = ''
    start_all()
    assert sorted(machine.name for machine in machines) == ["cache", "client", "db", "migrate", "web"]
    web.wait_for_open_port(80)
    (driver.out_dir / "guests").write_text(db.succeed("psql -U postgres -Atc 'SELECT * FROM guests'"))
    assert db.succeed("wget -qO- http://web/") == "hello from web"
    web.fail("touch /etc/file")
    db.fail("touch /docker-entrypoint-initdb.d/file")

    with subtest("a service is known only on its own networks"):
        client.succeed("true < /dev/tcp/web/80")
        client.fail("getent hosts db")

    with subtest("a service that exits is restarted"):
        cache.wait_for_open_port(6379)
        assert cache.succeed("echo $COLOUR $SIZE; stat -c %u /proc/$(pidof redis-server)") == "blue large\n999\n"
        cache.succeed("redis-cli -h sessions set visits 3", "redis-cli shutdown save")
        cache.wait_until_succeeds("redis-cli get visits | grep 3")
  '';
}
