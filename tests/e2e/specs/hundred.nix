# Tests that a hundred machines on one network can all ping each other. It is meant for containers.
{ pkgs, lib, ... }:
{
  nodes = lib.genAttrs (map (number: "n${toString number}") (lib.range 1 100)) (_: {
    systemd.enable = false;
    environment.systemPackages = with pkgs; [ fping nftables socat ];
  });
  testScript = ''
    from concurrent.futures import ThreadPoolExecutor

    start_all()
    names = " ".join(it.name for it in machines)
    with ThreadPoolExecutor(10) as pool:
        answers = list(pool.map(lambda it: it.succeed(f"fping -4 -i1 -r8 {names} | grep -c alive"), machines))
    assert answers == ["100\n"] * 100, answers
    n1.succeed(f"fping -6 -i1 -r8 -q {names}")
  '';
}
