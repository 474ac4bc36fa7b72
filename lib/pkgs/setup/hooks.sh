# Attributes as hooks and as lists, whether they are structured or not.
#
# The files of this folder are joined into one script. Every attribute is a variable in it, so the
# names that are the script's own start with an underscore.

# Runs the attribute of this name, or else the function, and then the array NAMEHooks.
runHook() {
    if [ -n "${!1-}" ]; then
        eval "${!1}"
    elif declare -F "$1" >/dev/null; then
        "$1"
    fi
    local _hooks="$1Hooks[@]" _hook
    for _hook in "${!_hooks}"; do eval "$_hook"; done
}

# Appends to the array $1 the items of the other variables: an array's elements, or a text's words.
concatTo() {
    local -n _list=$1
    local - _name _all _words
    set +u
    for _name in "${@:2}"; do
        _all="$_name[@]"
        if [[ ${!_name@a} == *a* ]]; then
            _list+=("${!_all}")
        elif [ -n "${!_name-}" ]; then
            IFS=$' \t\n' read -rd '' -a _words <<<"${!_name}" || true
            _list+=("${_words[@]}")
        fi
    done
}

# Says what it runs.
_run() {
    echo "+ ${*@Q}"
    "$@"
}

_has() {
    type -P "$1" >/dev/null
}

# How many jobs to run, unless the attribute $1 is false.
_jobs() {
    if [ -n "${!1-1}" ]; then echo "$NIX_BUILD_CORES"; else echo 1; fi
}
