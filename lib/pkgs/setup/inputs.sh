# The part of the standard build script that handles dependencies. It puts the build's inputs on the
# search paths, and records in the outputs which inputs their own users need.

_searchPaths=(PATH CPATH LIBRARY_PATH LD_RUN_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH ACLOCAL_PATH)
declare -A _used

# Prepends the directory $2 to the search path named $1, if the directory exists.
_search() {
    if [ -d "$2" ]; then
        export "$1=$2${!1:+:${!1}}"
    fi
}

# Adds the input $1, and the inputs that it propagates, to the search paths. Debian's packages are
# skipped, because they are installed in /usr, which every tool searches anyway.
_use() {
    if [ -n "${_used[$1]-}" ]; then return; fi
    _used[$1]=1
    local _file _input _shared=("$1"/lib/*.so*)
    for _file in "$1"/nix-support/{runtime-inputs,propagated-{,native-}build-inputs}; do
        if [ -e "$_file" ]; then
            for _input in $(<"$_file"); do _use "$_input"; done
        fi
    done
    if [ -e "$1/nix-support/debian-packages" ]; then return; fi
    _search PATH "$1/sbin"
    _search PATH "$1/bin"
    _search CPATH "$1/include"
    _search LIBRARY_PATH "$1/lib"
    # Every entry of LD_RUN_PATH becomes a run-time dependency, so only shared libraries belong there.
    if [ "${#_shared[@]}" != 0 ]; then _search LD_RUN_PATH "$1/lib"; fi
    _search PKG_CONFIG_PATH "$1/lib/pkgconfig"
    _search PKG_CONFIG_PATH "$1/share/pkgconfig"
    _search CMAKE_PREFIX_PATH "$1"
    _search ACLOCAL_PATH "$1/share/aclocal"
    if [ -f "$1/nix-support/setup-hook" ]; then _setupHooks+=("$1/nix-support/setup-hook"); fi
}

_useInputs() {
    local _inputs=() _input
    concatTo _inputs propagatedBuildInputs buildInputs propagatedNativeBuildInputs nativeBuildInputs
    for _input in "${_inputs[@]}"; do _use "$_input"; done
}

# Appends the values of the variables named by $3 and later to the file nix-support/$2 of the output $1.
_record() {
    local _items=()
    concatTo _items "${@:3}"
    if [ "${#_items[@]}" != 0 ] && [ -d "$1" ] && [ ! -L "$1" ]; then
        chmod u+w "$1"
        mkdir -p "$1/nix-support"
        # The file may be a read-only copy from an input, or a link into an input, so it is replaced.
        local _file=$1/nix-support/$2
        if [ -f "$_file" ]; then _items=($(<"$_file") "${_items[@]}"); fi
        chmod u+w "$1/nix-support"
        rm -f "$_file"
        printf '%s\n' "${_items[@]}" >"$_file"
    fi
}

_recordInputs() {
    if [ -n "${outputHash+set}" ]; then return; fi
    local _output _dev=${!outputDev-} _passedOn=()
    for _output in "${_outputs[@]}"; do
        case $_output in
            doc | devdoc | info | man) ;;
            *) _record "${!_output}" runtime-inputs __runtimeInputs ;;
        esac
    done
    # The package's headers and pkg-config files may refer to those of any input, so its users get those too.
    for _output in "$_dev"/{include,{lib,share}/{pkgconfig,cmake}}; do
        if [ -d "$_output" ]; then concatTo _passedOn __developmentInputs && break; fi
    done
    if [ -n "${_isSplit-}" ] && [ "$outputDev" != out ]; then
        for _output in "$outputBin" "$outputLib" "$outputInclude"; do
            if [ "$_output" != "$outputDev" ]; then _passedOn+=("${!_output}"); fi
        done
    fi
    _record "$_dev" propagated-build-inputs propagatedBuildInputs _passedOn
    _record "$_dev" propagated-native-build-inputs propagatedNativeBuildInputs
}
