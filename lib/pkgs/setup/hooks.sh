# The basic helpers of the standard build script, which `mkDerivation` runs.
#
# stdenv.nix joins the files of this directory into that one script. Every attribute of the derivation is
# a shell variable in it. To avoid clashes, the script's private names start with an underscore. The
# names without one are those of nixpkgs, and packages may call them.

# Runs the hook called $1: the code in the variable of that name, or else the function of that name.
# Then runs each element of the array NAMEHooks.
runHook() {
    if [ -n "${!1-}" ]; then
        eval "${!1}"
    elif declare -F "$1" >/dev/null; then
        "$1"
    fi
    local _hooks="$1Hooks[@]" _hook
    for _hook in "${!_hooks}"; do eval "$_hook"; done
}

# Appends the values of the variables named by $2 and later to the array named $1. A variable that is
# an array, as with structured attributes, adds its elements. A string adds its words.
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

# Prints a command, and runs it.
_run() {
    echo "+ ${*@Q}"
    "$@"
}

# Succeeds if the program $1 is on the PATH.
_has() {
    type -P "$1" >/dev/null
}

# Prints the number of parallel jobs to run. That is 1 if the attribute named $1 is false.
_jobs() {
    if [ -n "${!1-1}" ]; then echo "$NIX_BUILD_CORES"; else echo 1; fi
}
