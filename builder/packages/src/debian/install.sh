# Installs the packages in /.store/debs, as root in fakeroot's eyes, and then writes to /.store/work
# what only fakeroot knows: owners, modes and capabilities.
set -eu
debs=/.store/debs
LD_PRELOAD=/.store/creator.so:$LD_PRELOAD

printf '#!/bin/sh\nexit 101\n' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

if [ -e /var/lib/dpkg/status ]; then
    # apt finds the order that Pre-Depends ask for.
    mkdir -p /tmp/apt/archives/partial
    [ -z "$(ls "$debs")" ] || apt-get install --yes --no-install-recommends --no-remove \
        -o APT::Sandbox::User=root -o Dir::Cache=/tmp/apt -o Dir::Log=/tmp/apt \
        -o Dpkg::Use-Pty=false -o Dpkg::Options::=--force-unsafe-io "$debs"/*.deb
else
    # The files are in place already, but dpkg knows nothing yet. Essential packages depend on each
    # other without saying so: on the users, then on awk, then on the folders.
    mkdir -p /var/lib/dpkg
    : >/var/lib/dpkg/status
    dpkg="dpkg --force-unsafe-io --force-depends"
    for first in base-passwd mawk base-files dpkg libc6 perl-base debconf; do
        $dpkg --install "$debs/$first"_*.deb
    done
    $dpkg --unpack --skip-same-version "$debs"/*.deb
    dpkg --force-unsafe-io --configure --pending
    # What Debian's installer would write.
    printf '127.0.0.1 localhost\n::1 localhost\n' >/etc/hosts
    : >/etc/resolv.conf
fi

rm -f /usr/sbin/policy-rc.d /var/log/dpkg.log /var/log/alternatives.log \
    /var/lib/dpkg/*-old /var/cache/debconf/*-old /var/cache/ldconfig/aux-cache

cd /
list() { find . -path ./.store -prune -o "$@" \( -path ./proc -o -path ./dev -o -path ./tmp \) -prune; }
list -printf '%U %G %m %i %P\0' >/.store/work/owners
# Only a package that brings setcap can have used it. tar gives the value as the kernel has it.
if [ -x /usr/sbin/getcap ]; then
    getcap -r usr etc opt var | sed 's/ [^/]*$//'
fi | tar --create --xattrs --xattrs-include=security.capability \
    --verbatim-files-from --files-from=- --file=/.store/work/capabilities
