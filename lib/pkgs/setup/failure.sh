# The part of the standard build script that handles a failure. It prints hints at the end of the log,
# and saves the shell's state so that the user can continue the build by hand.

_advice=()

# Records a hint that is printed only if the build fails later.
_advise() {
    _advice+=("$1")
}

# Fails the build with the message $1. The other arguments replace the recorded hints.
_fail() {
    echo "error: $1" >&2
    _advice=("${@:2}")
    exit 1
}

# Writes $NIX_BUILD_TOP/env-vars. A shell that sources the file gets the build's variables, functions
# and working directory.
dumpVars() {
    local - _name _names
    set +ux
    mapfile -t _names < <(compgen -v)
    {
        for _name in "${_names[@]}"; do
            case $_name in
                BASH* | COMP_* | DIRSTACK | EPOCH* | FUNCNAME | GROUPS | HISTCMD | LINENO | OLDPWD) ;;
                PIPESTATUS | PWD | RANDOM | SECONDS | SHLVL | SRANDOM | TERM | _ | _name | _names) ;;
                *) [[ ${!_name@a} == *r* ]] || declare -p "$_name" ;;
            esac
        done
        declare -f
        echo 'shopt -s nullglob'
        echo '_wrapCompilers'
        echo "cd ${PWD@Q}"
    } >"$NIX_BUILD_TOP/env-vars"
}

_reportFailure() {
    set +eux
    dumpVars
    local _hint
    for _hint in "${_advice[@]}"; do echo "hint: $_hint" >&2; done
}
