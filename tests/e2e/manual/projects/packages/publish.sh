# Makes the packages, repositories and keys that docs/guides/packages.md names. The test serves `sites/`.
top=$PWD
export GNUPGHOME="$(mktemp -d)"
trap 'gpgconf --kill all; rm -rf "$GNUPGHOME"' EXIT

# package NAME DEPENDS DIRECTORY: makes DIRECTORY/NAME.deb, with a program that prints NAME.
package() {
    mkdir -p tree/DEBIAN tree/usr/bin "$3"
    printf 'Package: %s\nVersion: 1\nArchitecture: all\nMaintainer: -\nDescription: -\nDepends: %s\n' \
        "$1" "$2" >tree/DEBIAN/control
    printf '#!/bin/sh\necho %s\n' "$1" >"tree/usr/bin/$1"
    chmod -R 755 tree
    SOURCE_DATE_EPOCH=1 dpkg-deb --root-owner-group --build tree "$3/$1.deb"
    rm -r tree
}

# publish NAME DIRECTORY SUITE: lists the packages in DIRECTORY/pool, and signs the list with a new key.
publish() (
    cd "$2"
    list=main/binary-amd64/Packages
    mkdir -p "dists/$3/${list%/*}"
    dpkg-scanpackages pool >"dists/$3/$list"
    cd "dists/$3"
    printf 'Suite: %s\nComponents: main\nArchitectures: amd64\nDate: %s\nSHA256:\n %s %s %s\n' "$3" \
        "$(date -Ru -d yesterday)" "$(sha256sum <$list | cut -c-64)" "$(wc -c <$list)" $list >Release
    gpg --batch --passphrase '' --quick-generate-key "$1@example.invalid" ed25519 sign never
    gpg --batch --local-user "$1@example.invalid" --clearsign --output InRelease Release
)

package libserver libc6 .
package server libserver .

package vendor-server 'other-tool, folder-tool' sites/vendor/apt/pool
publish vendor sites/vendor/apt stable
gpg --armor --export vendor@example.invalid >vendor.asc

package other-tool libc6 sites/other/debian/pool
publish other sites/other/debian trixie
gpg --export other@example.invalid >other.gpg

package folder-tool libc6 repository
(cd repository && dpkg-scanpackages . >Packages)

wheel=answer-1-py3-none-any.whl
mkdir -p wheel/answer-1.dist-info
cd wheel
echo 'VALUE = 42' >answer.py
printf 'Metadata-Version: 2.1\nName: answer\nVersion: 1\n' >answer-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >answer-1.dist-info/WHEEL
touch answer-1.dist-info/RECORD
python3 -m zipfile --create "$top/$wheel" *
