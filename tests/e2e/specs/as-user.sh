# Usage: as-user PRIVILEGES COMMAND…
#
# Runs COMMAND as the user nobody. If PRIVILEGES contains `ids`, that user gets the subordinate IDs in
# the file ./subid. If it contains `cgroup`, the user gets a control group of its own.
# The caller runs this script in a new mount namespace, so the host's files stay as they are.
set -e
privileges=$1
shift
case $privileges in *ids*)
    mount --bind subid /etc/subuid
    mount --bind subid /etc/subgid
esac
case $privileges in *cgroup*)
    own=$(findmnt -nft cgroup2 -o target)$(sed -n 's/^0:://p' /proc/self/cgroup)
    group=$own/user-$$
    mkdir "$group"
    trap 'echo $$ >"$own/cgroup.procs"; rmdir "$group"' EXIT
    chown -R nobody: "$group"
    echo $$ >"$group/cgroup.procs"
esac
setpriv --reuid=nobody --regid=nogroup --clear-groups "$@"
