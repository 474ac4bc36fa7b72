# Makes inputs visible to the build, and records in the outputs what their users need in turn.

_searchPaths=(PATH CPATH LIBRARY_PATH LD_RUN_PATH PKG_CONFIG_PATH CMAKE_PREFIX_PATH ACLOCAL_PATH)
declare -A _used

# Puts a folder first on a search path, if it exists.
_search() {
    if [ -d "$2" ]; then
        export "$1=$2${!1:+:${!1}}"
    fi
}

# Debian's packages are in /usr, where everything looks. Other inputs have to be pointed out.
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
    # A program refers to all that is on this path, which is no place for a `dev` output.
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

# Adds the items of the variables from $3 on to the list $2 of the output at $1.
_record() {
    local _items=()
    concatTo _items "${@:3}"
    if [ "${#_items[@]}" != 0 ] && [ -d "$1" ] && [ ! -L "$1" ]; then
        chmod u+w "$1"
        mkdir -p "$1/nix-support"
        # It may have been copied from an input, or lead into one.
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
    # Its headers and pkg-config files may name those of any input.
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
