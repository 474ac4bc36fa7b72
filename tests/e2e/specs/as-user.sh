# Runs a command as nobody. The first argument may give that user `ids` and a `cgroup`.
# It is run in a mount namespace of its own, so the host's files stay as they are.
set -e
powers=$1
shift
case $powers in *ids*)
    mount --bind subid /etc/subuid
    mount --bind subid /etc/subgid
esac
case $powers in *cgroup*)
    own=$(findmnt -nft cgroup2 -o target)$(sed -n 's/^0:://p' /proc/self/cgroup)
    group=$own/user-$$
    mkdir "$group"
    trap 'echo $$ >"$own/cgroup.procs"; rmdir "$group"' EXIT
    chown -R nobody: "$group"
    echo $$ >"$group/cgroup.procs"
esac
setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
