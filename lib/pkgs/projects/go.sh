# The stages of a Go project's build; see default.nix and common.sh.

_projectSystem=go
# `go.sum` has the hash of every module, so Go's checksum database is not needed. With `-trimpath`, what Go has
# compiled in one stage fits the next, although the directories differ.
export GOSUMDB=off GOTOOLCHAIN=local GOPATH=$HOME/go GOCACHE=$HOME/go-cache
export GOFLAGS="-trimpath -buildvcs=false ${GOFLAGS-}"

# Creates Go's module cache, with only what a build reads.
_download() {
    local _version
    _needInImage go
    _version=$(cd / && go env GOVERSION) _version=${_version#go} _version=${_version%% *}
    _isAtLeast "$_version" "${goVersion:-1}" ||
        _refuseToolchain "go.mod asks for Go $goVersion or later" "Go $_version" "golang:$goVersion"
    mkdir "$out"
    if [ -z "${__downloadsFor-}" ]; then return; fi
    GOMODCACHE=$out go mod download -modcacherw
    rm -rf "$out/cache/vcs" "$out/cache/lock"
    if [ -d "$out/cache" ]; then find "$out/cache" -type f ! -name '*.mod' ! -name '*.ziphash' -delete; fi
}

# Links the files of the build caches that are the arguments into this build's cache.
_useCaches() {
    local _cache
    export GOMODCACHE=${__downloads-} GOPROXY=off
    mkdir "$GOCACHE"
    for _cache; do
        cp -RsfT "$_cache/" "$GOCACHE"
        chmod -R u+w "$GOCACHE"
    done
    # Otherwise Go would spend time on removing the links, whose files look old.
    date +%s >"$GOCACHE/trim.txt"
}

# Makes the new files in this build's cache the output.
_keepCache() {
    find "$GOCACHE" -type l -delete
    rm -f "$GOCACHE"/{trim.txt,README}
    find "$GOCACHE" -mindepth 1 -type d -empty -delete
    mv "$GOCACHE" "$out"
}

_compileStandardLibrary() {
    _needInImage go
    _useCaches
    go build std
    _keepCache
}

# Runs the Go subcommand $1, with the package's build tags.
_go() {
    local _tags=()
    concatTo _tags tags
    _run go "$1" -tags "$(IFS=,; echo "${_tags[*]}")" "${@:2}"
}

_compileDependencies() {
    _useCaches "$__standardLibrary"
    # `-export` compiles the packages, and `-e` skips any that only another operating system needs.
    if [ -n "$goImports" ]; then _go list -e -export -deps $goImports >/dev/null; fi
    _keepCache
}

_useDependencies() {
    _useCaches "$__standardLibrary" "$__dependencies"
    local _chosen=()
    concatTo _chosen subPackages
    _goPackages=("${_chosen[@]/#/./}")
    if [ -e go.work ]; then _allGoPackages=($(go list -m -f '{{.Dir}}/...')); else _allGoPackages=(./...); fi
    if [ "${#_chosen[@]}" = 0 ]; then _goPackages=("${_allGoPackages[@]}"); fi
}

_goBuild() {
    local _flags=()
    concatTo _flags ldflags
    mkdir -p "$GOPATH/bin"
    # A library may be built only to run its tests, and then has no program to write.
    local _output=(-o "$GOPATH/bin/")
    if [[ -n ${doCheck-} && $(_go list -f '{{.Name}}:' "${_goPackages[@]}") != *main:* ]]; then _output=(); fi
    _go build -ldflags "${_flags[*]}" "${_output[@]}" "${_goPackages[@]}"
}

_goCheck() {
    local _flags=()
    concatTo _flags checkFlags
    _go test "${_allGoPackages[@]}" "${_flags[@]}"
}

_goInstall() {
    cp -R "$GOPATH/bin" "$_prefix"
}
