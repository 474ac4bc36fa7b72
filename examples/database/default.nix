# Shows how cases, the named scenarios of a test, share their set-up. `testScript` fills a large
# MariaDB table once, and four cases start from that state. The cases `insert` and `alter` also
# begin with the same piece of Python, `delete`, which therefore runs only once too. Run it with
# `store vm examples/database`.
let
  delete = ''
    sql("DELETE FROM sales WHERE id % 4 = 0")
    assert count() == rows * 3 // 4
  '';
in
{
  name = "database";

  nodes.machine.services.mysql = {
    enable = true;
    ensureDatabases = [ "shop" ];
  };

  testScript = ''
    import shlex

    def sql(query):
        return machine.succeed(f"mariadb -N shop -e {shlex.quote(query)}")

    def count(condition="TRUE"):
        return int(sql(f"SELECT COUNT(*) FROM sales WHERE {condition}"))

    def fill(numbers):
        sql(f"INSERT INTO sales (id, price, code) SELECT seq, seq % 1000, MD5(seq) FROM {numbers}")

    rows = 400_000
    machine.wait_for_unit("mysql")
    sql("DROP TABLE IF EXISTS sales")
    sql("CREATE TABLE sales (id INT PRIMARY KEY, price INT, code CHAR(32), KEY (price), KEY (code))")
    fill(f"seq_1_to_{rows}")
  '';

  cases.insert = [
    delete
    ''
      fill(f"seq_4_to_{rows}_step_4")
      assert count() == rows
    ''
  ];
  cases.alter = [
    delete
    ''
      sql("ALTER TABLE sales ADD COLUMN tax INT DEFAULT 7")
      assert count("tax = 7") == rows * 3 // 4
    ''
  ];
  cases.select = ''
    assert len(sql("SELECT * FROM sales WHERE price < 250").splitlines()) == rows // 4
  '';
  cases.update = ''
    sql("UPDATE sales SET price = price + 1000 WHERE id % 4 = 0")
    assert count("price >= 1000") == rows // 4
  '';
}
