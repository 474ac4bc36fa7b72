# Puts what was installed into the shape that other packages expect.

fixupPhase() {
    # An earlier script may have changed these.
    local - _output IFS=$' \t\n'
    set +fu
    shopt -s nullglob
    for _output in "${_outputs[@]}"; do
        if [[ -d ${!_output} && ! -L ${!_output} ]]; then chmod -R u+w "${!_output}"; fi
    done
    runHook preFixup
    for _output in "${_outputs[@]}"; do
        if [[ -d ${!_output} && ! -L ${!_output} ]]; then _gatherLibraries "${!_output}"; fi
        # It has to be set, and false.
        if [[ -e ${!_output} && -z ${dontStrip-1} ]]; then _strip "${!_output}"; fi
    done
    if [ "${#_outputs[@]}" != 1 ]; then _splitOutputs; fi
    if [ -n "${setupHook-}" ]; then
        install -Dm644 "$setupHook" "${!outputDev}/nix-support/setup-hook"
    fi
    runHook postFixup
    if [ "${#_outputs[@]}" != 1 ]; then _checkCycles; fi
}

# A link stays behind, for whatever has the old place written in it.
_gatherLibraries() {
    local _pair _folder
    for _pair in lib64:lib lib/x86_64-linux-gnu:.; do
        _folder=$1/${_pair%:*}
        if [[ -d $_folder && ! -L $_folder && ! -L $1/lib && -z ${dontMoveLib64-} ]]; then
            _merge "$_folder" "$1/lib"
            ln -s "${_pair#*:}" "$_folder"
        fi
    done
}

# The build ID goes too: it is a hash of the debugging information as well.
_strip() {
    local _file
    while IFS= read -rd '' _file; do
        strip --strip-debug --remove-section=.note.gnu.build-id "$_file" ||
            echo "warning: $_file is not stripped" >&2
    done < <(LC_ALL=C find "$1" -type f -exec grep -lZsaP -m1 '\A(\x7fELF|!<arch>$)' {} +)
}
