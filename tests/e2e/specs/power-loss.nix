# `store` itself runs in the guest, on the guest's ext4, and the power is cut while it works.
{ pkgs, ... }:
{
  nodes.machine.systemd.enable = false;
  testScript = ''
    import random, time

    STORE = "${./program} --root /disk/root"
    ELSEWHERE = "${./program} --root /run/root"
    # Small trees are synced file by file, and large ones with their whole file system.
    MAKE = """make() { rm -rf /run/$1; mkdir -p /run/$1/sub; for i in $(seq $2); do
                echo $RANDOM$RANDOM > /run/$1/sub/$i; done; head -c 70K /dev/urandom > /run/$1/big; }
    """
    CHURN = f"""{MAKE} while :; do
        make small 3; make large 70; {STORE} add /run/small /run/large
        {STORE} eval '(derivation {{ name = "a"; system = "b"; builder = /run/small; }}).drvPath'
        touch /run/busy; [ "$1" != collect ] || {STORE} gc
    done"""

    def power_on():
        # Not through the overlay. Debian's base has no `mount`, so this is the system call.
        mount = '@text = qw(/dev/vda /disk ext4); syscall(165, @text, 0, 0) == 0 or die $!'
        machine.succeed(f"mkdir -p /disk; perl -e '{mount}'")

    seeded = random.Random(4)
    power_on()
    for work in ["add", "collect", "add", "collect"]:
        machine.succeed(f"set -- {work}; ({CHURN}) >/dev/null 2>&1 &")
        machine.wait_until_succeeds("test -e /run/busy")
        time.sleep(seeded.random())
        # What a command has reported has to be there afterwards. A link keeps it from the collector.
        kept = machine.succeed(
            f"""{MAKE} make own {3 if work == "add" else 70}
            {ELSEWHERE} export $({ELSEWHERE} add /run/own) -o - | {STORE} import - -o /disk/result"""
        ).strip()
        machine.crash()
        power_on()
        print(machine.succeed(f"{STORE} verify; {STORE} gc; {STORE} verify"))
        machine.succeed(f"test $(readlink /disk/result) = {kept}; test $(wc -c <{kept}/big) = 71680")

    # The cut is real: it loses what was not synced.
    machine.succeed("echo synced >/disk/a; sync; echo unsynced >/disk/b")
    machine.crash()
    power_on()
    machine.succeed("test $(cat /disk/a) = synced; test ! -s /disk/b")
  '';
}
