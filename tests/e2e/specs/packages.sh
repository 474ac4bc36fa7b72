# Makes the packages, the APT repository and the keys that packages.nix needs, in the current directory.

# package NAME VERSION DEPENDS PROGRAM POSTINST FILE: builds FILE. PROGRAM and POSTINST are shell code.
package() {
    mkdir -p tree/DEBIAN tree/usr/bin
    printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: -\nDescription: -\nDepends: %s\n' \
        "$1" "$2" "$3" >tree/DEBIAN/control
    printf '#!/bin/sh\n%s\n' "$4" >"tree/usr/bin/$1"
    printf '#!/bin/sh -e\n%s\n' "$5" >tree/DEBIAN/postinst
    chmod 755 tree/DEBIAN "tree/usr/bin/$1" tree/DEBIAN/postinst
    dpkg-deb --root-owner-group --build tree "$6" >/dev/null 2>&1
    rm -r tree
}
ask='. /usr/share/debconf/confmodule; db_get mine/colour; echo "$RET" >/etc/mine'
for version in 1 2 3; do
    package mine $version debconf "echo $version" "$ask" mine-$version.deb
done

mkdir repository
package vendor-tool 1.0 'vendor-data (>= 2), hello' hello : repository/vendor-tool_1.0_all.deb
package vendor-data 2 libc6 : : repository/vendor-data_2_all.deb
cd repository
for deb in *.deb; do
    dpkg-deb --field "$deb"
    printf 'Filename: ./%s\nSize: %s\nSHA256: %s\n\n' "$deb" "$(wc -c <"$deb")" "$(sha256sum <"$deb" | cut -c-64)"
done >Packages
printf 'Date: %s\nSHA256:\n %s %s Packages\n' \
    "$(date -Ru -d yesterday)" "$(sha256sum <Packages | cut -c-64)" "$(wc -c <Packages)" >Release

export GNUPGHOME="$(mktemp -d)"
trap 'gpgconf --kill all; rm -rf "$GNUPGHOME"' EXIT
for name in key other; do
    gpg --batch --quiet --passphrase '' --quick-generate-key "$name@example.invalid" ed25519 sign never
    gpg --armor --export "$name@example.invalid" >"../$name.asc"
done
gpg --batch --quiet --local-user key@example.invalid --clearsign --output InRelease Release
