# What a failed build leaves: advice at the end of its log, and its state for a shell to take up.

_advice=()

# Keeps a hint, to be shown only if the build fails.
_advise() {
    _advice+=("$1")
}

_fail() {
    echo "error: $1" >&2
    _advice=("${@:2}")
    exit 1
}

# Writes $NIX_BUILD_TOP/env-vars, which gives a shell this one's variables, functions and folder.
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
