# The functions that the builds of all Cargo, npm, Go and Python projects share. default.nix explains the stages
# of such a build, and joins this file with the ecosystem's own. That file defines these functions:
#
# - `_download`, which is the first stage.
# - `_useDependencies`, which gives the last stage the results of the earlier ones.
# - The steps Build, Check and Install of the system that it names in `_projectSystem`; see ../setup/phases.sh.

export HOME=$NIX_BUILD_TOP

# The last stage runs this phase before it is configured.
preConfigurePhases="${preConfigurePhases-} dependenciesPhase"
dependenciesPhase() {
    _sourceTop=$PWD
    cd "$__projectRoot"
    _useDependencies
}

# Copies the project's skeleton to where the last stage has its sources, and changes into the project's directory.
_enterSkeleton() {
    _sourceTop=$NIX_BUILD_TOP/source
    _addDirectory "$__skeleton" .
    eval "$__addDirectories"
    cd "$_sourceTop/$__projectRoot"
}

# Copies the store object $1 to the path $2 within the skeleton.
_addDirectory() {
    mkdir -p "$_sourceTop/$2"
    cp -RT "$1/" "$_sourceTop/$2"
    chmod -R u+w "$_sourceTop/$2"
}

# Succeeds if the version $1 is at least the version $2. A missing last number counts as 0.
_isAtLeast() {
    [ "$(printf '%s\n' "$1.0" "$2" | sort -V | head -n 1)" = "$2" ]
}

# Fails because the project asks for another toolchain. $1 says what it asks for, $2 what the build has, and $3 is an
# image that would do.
_refuseToolchain() {
    if [ -z "$checkToolchain" ]; then return; fi
    local _owner=Debian
    if [ -n "${__imagePath-}" ]; then _owner="the build image"; fi
    _fail "$1, but $_owner has $2" \
        "to build with the toolchain of a container image, set buildImage = \"$3\"" \
        "to build with $2 anyway, set checkToolchain = false"
}

# Fails if the program $1 is missing, which can only happen in a container image.
_needInImage() {
    _has "$1" || _fail "the build image has no $1" "choose another buildImage"
}

# Succeeds if the package is being built for `--coverage`.
_hasCoverage() {
    [[ " ${__variants-} " == *" coverage "* ]]
}
