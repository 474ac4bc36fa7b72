# Tests that a store survives power cuts. `store` itself runs in the guest, on the guest's ext4 disk,
# and the script cuts the power while `store` is writing. faults.rs provides `store` as ./program.
{ pkgs, ... }:
{
  nodes.machine.systemd.enable = false;
  testScript = ''
    import random, time

    STORE = "${./program} --root /disk/root"
    ELSEWHERE = "${./program} --root /run/root"
    # `store` syncs a small tree file by file, and a large tree by syncing the whole file system. So
    # the loop adds trees of both sizes.
    MAKE = """make() { rm -rf /run/$1; mkdir -p /run/$1/sub; for i in $(seq $2); do
                echo $RANDOM$RANDOM > /run/$1/sub/$i; done; head -c 70K /dev/urandom > /run/$1/big; }
    """
    CHURN = f"""{MAKE} while :; do
        make small 3; make large 70; {STORE} add /run/small /run/large
        {STORE} eval '(derivation {{ name = "a"; system = "b"; builder = /run/small; }}).drvPath'
        touch /run/busy; [ "$1" != collect ] || {STORE} gc
    done"""

    def power_on():
        # Mount the disk directly, because the guest's root is an overlay. The guest has no mount(8), so
        # Perl calls mount(2).
        mount = '@text = qw(/dev/vda /disk ext4); syscall(165, @text, 0, 0) == 0 or die $!'
        machine.succeed(f"mkdir -p /disk; perl -e '{mount}'")

    seeded = random.Random(4)
    power_on()
    for work in ["add", "collect", "add", "collect"]:
        machine.succeed(f"set -- {work}; ({CHURN}) >/dev/null 2>&1 &")
        machine.wait_until_succeeds("test -e /run/busy")
        time.sleep(seeded.random())
        # An object whose import has finished must survive the cut. The link /disk/result protects it
        # from garbage collection.
        kept = machine.succeed(
            f"""{MAKE} make own {3 if work == "add" else 70}
            {ELSEWHERE} export $({ELSEWHERE} add /run/own) -o - | {STORE} import - -o /disk/result"""
        ).strip()
        machine.crash()
        power_on()
        print(machine.succeed(f"{STORE} verify; {STORE} gc; {STORE} verify"))
        machine.succeed(f"test $(readlink /disk/result) = {kept}; test $(wc -c <{kept}/big) = 71680")

    # Check that a power cut really loses data that was not synced.
    machine.succeed("echo synced >/disk/a; sync; echo unsynced >/disk/b")
    machine.crash()
    power_on()
    machine.succeed("test $(cat /disk/a) = synced; test ! -s /disk/b")
  '';
}
