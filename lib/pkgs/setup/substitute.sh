# The functions `substitute` and `substituteInPlace`, with which a package's own scripts replace text in
# files. They work as in nixpkgs, and are part of the standard build script.

# substitute FROM TO [--replace-fail OLD NEW | --replace-warn OLD NEW | --replace-quiet OLD NEW
#                     | --subst-var NAME | --subst-var-by NAME VALUE]...
substitute() {
    local _from=$1 _to=$2 _text _old _new _flag
    shift 2
    [ -f "$_from" ] || _fail "substitute: there is no file $_from"
    if IFS= read -rd '' _text <"$_from"; then _fail "substitute: $_from is not text"; fi
    while [ $# != 0 ]; do
        _flag=$1
        case $_flag:$# in
            --subst-var:1 | --subst-var-by:[12] | --replace*:[12]) _fail "substitute: $_flag lacks a value" ;;
            --replace:* | --replace-fail:* | --replace-warn:* | --replace-quiet:*) _old=$2 _new=$3 && shift 3 ;;
            --subst-var-by:*) _old=@$2@ _new=$3 && shift 3 ;;
            --subst-var:*) _old=@$2@ _new=${!2?} && shift 2 ;;
            *) _fail "substitute: there is no flag $_flag" ;;
        esac
        if [[ $_text != *"$_old"* ]]; then
            case $_flag in
                --replace-fail) _fail "substitute: $_from does not have ${_old@Q}" ;;
                --replace | --replace-warn) echo "warning: $_from does not have ${_old@Q}" >&2 ;;
            esac
        fi
        _text=${_text//"$_old"/"$_new"}
    done
    printf %s "$_text" >"$_to"
}

# substituteInPlace FILE... FLAG...
substituteInPlace() {
    local _files=() _file
    while [[ $# != 0 && $1 != --* ]]; do _files+=("$1") && shift; done
    [ "${#_files[@]}" != 0 ] || _fail "substituteInPlace: no file is named"
    for _file in "${_files[@]}"; do substitute "$_file" "$_file" "$@"; done
}
