# The fixup phase of the standard build script. It rearranges the installed files into the layout that
# other packages expect.

fixupPhase() {
    # The package's own scripts may have changed the shell's options, so they are reset.
    local - _output IFS=$' \t\n'
    set +fu
    shopt -s nullglob
    for _output in "${_outputs[@]}"; do
        if [[ -d ${!_output} && ! -L ${!_output} ]]; then chmod -R u+w "${!_output}"; fi
    done
    runHook preFixup
    for _output in "${_outputs[@]}"; do
        if [[ -d ${!_output} && ! -L ${!_output} ]]; then _gatherLibraries "${!_output}"; fi
        # Files are stripped only if the package explicitly sets `dontStrip = false`.
        if [[ -e ${!_output} && -z ${dontStrip-1} ]]; then _strip "${!_output}"; fi
    done
    if [ "${#_outputs[@]}" != 1 ]; then _splitOutputs; fi
    if [ -n "${setupHook-}" ]; then
        install -Dm644 "$setupHook" "${!outputDev}/nix-support/setup-hook"
    fi
    runHook postFixup
    if [ "${#_outputs[@]}" != 1 ]; then _checkCycles; fi
}

# Moves lib64 and lib/x86_64-linux-gnu of the output $1 into lib. A symbolic link takes the place of each,
# because installed files may refer to the old path.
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

# Strips the debugging information from the ELF files and archives below $1. The build ID is removed too,
# because it is a hash that covers the debugging information.
_strip() {
    local _file
    while IFS= read -rd '' _file; do
        strip --strip-debug --remove-section=.note.gnu.build-id "$_file" ||
            echo "warning: $_file is not stripped" >&2
    done < <(LC_ALL=C find "$1" -type f -exec grep -lZsaP -m1 '\A(\x7fELF|!<arch>$)' {} +)
}
