# Tests PostgreSQL's streaming replication. `testScript` sets it up once, and each case (a named
# scenario) then gets its own copy of both running machines. A case is a list of pieces of Python.
# The pieces with which several cases begin run only once, as this tree shows:
#
#   set-up ─┬─ partition ─┬─ catch-up
#           │             └─ split-brain
#           └─ crash ─────┬─ recovery
#                         └─ promotion
let
  partition = ''
    net.partition([primary], [standby])
    add(primary, "pear")
    t.assertEqual(fruit(standby), "apple")
  '';
  crash = ''
    add(primary, "plum")
    wait_for(standby, "apple plum")
    primary.crash()
  '';
  promote = ''t.assertEqual(sql(standby, "SELECT pg_promote(wait_seconds => 300)"), "t")'';
in
{
  name = "replication";

  defaults.services.postgresql = {
    enable = true;
    enableTCPIP = true;
    authentication = "host replication postgres samenet trust";
  };
  nodes.primary = { };
  nodes.standby = { };

  testScript = { nodes, ... }: ''
    import shlex

    def sql(node, query):
        return node.succeed(f"runuser -u postgres -- psql -Atc {shlex.quote(query)}").strip()

    def add(node, name):
        sql(node, f"INSERT INTO fruit VALUES ('{name}')")

    def fruit(node):
        return sql(node, "SELECT string_agg(name, ' ' ORDER BY name) FROM fruit")

    def wait_for(node, names):
        retry(lambda _: fruit(node) == names, timeout=300)

    start_all()
    for node in machines:
        node.wait_for_unit("postgresql")
    sql(primary, "CREATE TABLE fruit (name text)")

    data = "${nodes.standby.services.postgresql.dataDir}"
    standby.succeed(
        f"systemctl stop 'postgresql*' && rm -r {data}",
        f"runuser -u postgres -- pg_basebackup -h primary -D {data} --checkpoint=fast --write-recovery-conf",
        "systemctl start postgresql",
    )
    add(primary, "apple")
    wait_for(standby, "apple")
    t.assertRaises(AssertionError, add, standby, "refused")
  '';

  cases.catch-up = [
    partition
    ''
      net.heal()
      wait_for(standby, "apple pear")
    ''
  ];
  cases.split-brain = [
    partition
    promote
    ''
      add(standby, "quince")
      t.assertEqual((fruit(primary), fruit(standby)), ("apple pear", "apple quince"))
    ''
  ];
  cases.recovery = [
    crash
    ''
      primary.start()
      primary.wait_for_unit("postgresql")
      add(primary, "quince")
      wait_for(standby, "apple plum quince")
    ''
  ];
  cases.promotion = [
    crash
    promote
    ''
      add(standby, "quince")
      t.assertEqual(fruit(standby), "apple plum quince")
    ''
  ];
}
