# The part of the standard build script that splits a package into several outputs, such as `lib` and `dev`.
# It decides which output each kind of file belongs in, and moves the files there.

# Sets the variable named $1 to the first of the other arguments that is one of the package's outputs,
# or else to the main output. A variable that the package has set is left unchanged.
_assignOutput() {
    local _name
    for _name in "${@:2}" out "${_outputs[0]}"; do
        if [[ -z ${!1-} && " ${_outputs[*]} " == *" $_name "* ]]; then printf -v "$1" %s "$_name"; fi
    done
}

_assignOutputs() {
    _assignOutput _mainOutput
    _assignOutput outputDev dev
    _assignOutput outputBin bin
    _assignOutput outputInclude "$outputDev"
    _assignOutput outputLib lib
    _assignOutput outputDoc doc
    _assignOutput outputDevdoc devdoc "$outputDoc"
    _assignOutput outputMan man "$outputBin"
    _assignOutput outputInfo info "$outputBin"
    _prefix=${!_mainOutput}
}

# Moves $1 to $2. If both are directories, their contents are merged.
_merge() {
    if [[ -d $1 && ! -L $1 && -d $2 ]]; then
        local _entry
        for _entry in "$1"/{*,.[!.]*,..?*}; do _merge "$_entry" "$2/${_entry##*/}"; done
        rmdir "$1"
    else
        mkdir -p "${2%/*}"
        mv -T "$1" "$2"
    fi
}

# Moves the files that match the pattern $1, in any output, to the same relative path in the output $2.
moveToOutput() {
    local _output _from _path IFS=
    for _output in "${_outputs[@]}"; do
        _from=${!_output}
        if [ "$_from" = "$2" ] || [ -L "$_from" ]; then continue; fi
        for _path in "$_from"/$1; do
            if [ ! -e "$_path" ] && [ ! -L "$_path" ]; then continue; fi
            _merge "$_path" "$2/${_path#"$_from"/}"
            _path=${_path%/*}
            while [ "$_path" != "$_from" ] && rmdir "$_path" 2>/dev/null; do _path=${_path%/*}; done
        done
    done
}

# Moves the directory $1 from the main output to the output named $2. Files that the package has put
# into another output stay there.
_moveFromMain() {
    local _outputs=("$_mainOutput")
    moveToOutput "$1" "${!2}"
}

_splitOutputs() {
    _isSplit=1
    local _folder _file _output
    for _folder in bin sbin; do _moveFromMain "$_folder" "$outputBin"; done
    for _folder in lib libexec; do _moveFromMain "$_folder" "$outputLib"; done
    _moveFromMain include "$outputInclude"
    _moveFromMain share/doc "$outputDoc"
    _moveFromMain share/gtk-doc "$outputDevdoc"
    _moveFromMain share/man "$outputMan"
    _moveFromMain share/info "$outputInfo"
    if [[ " ${_outputs[*]} " == *" static "* ]]; then moveToOutput 'lib/*.a' "$static"; fi

    if [ "$outputDev" = out ] && [ "$outputLib" = out ] && [ "$outputBin" = out ]; then return; fi
    local _development=({lib,share}/{pkgconfig,cmake} share/aclocal)
    for _output in "${_outputs[@]}"; do
        for _file in "${!_output}"/{lib,share}/*/{,cmake/}*{Config,-config}.cmake; do
            _file=${_file#"${!_output}"/}
            if [[ $_file == */*/cmake/* ]]; then _development+=("${_file%/*}"); else _development+=("${_file%/*}/*.cmake"); fi
        done
        for _file in "${!_output}"/bin/*-config; do
            if grep -qIse --cflags "$_file"; then _development+=("bin/${_file##*/}"); fi
        done
    done
    for _folder in "${_development[@]}"; do moveToOutput "$_folder" "${!outputDev}"; done
    _repairPaths
    _repairLinks
}

# Rewrites the paths in pkg-config, CMake and libtool files, so that they name the outputs to which the
# files have moved.
_repairPaths() {
    local _roots='\$\{(prefix|exec_prefix|_IMPORT_PREFIX|PACKAGE_PREFIX_DIR)\}' _pair _owner _folder
    # A package's name may contain characters that are special in a regular expression.
    for _owner in "$_prefix" "${!outputLib}"; do _roots+="|${_owner//[+?]/.}"; done
    # Some projects put the prefix in front of a directory that is already absolute.
    local _edits=(-e "s#($_roots)/+$NIX_STORE/#$NIX_STORE/#g")
    for _pair in include:outputInclude lib:outputLib libexec:outputLib bin:outputBin sbin:outputBin \
        share:_mainOutput {lib,share}/{pkgconfig,cmake}:outputDev share/aclocal:outputDev; do
        _folder=${_pair%:*} _owner=${_pair#*:}
        _owner=${!_owner}
        if [ -d "${!_owner}/$_folder" ]; then
            _edits+=(-e "s#($_roots)/$_folder\\b#${!_owner}/$_folder#g")
        fi
    done
    for _owner in "${_outputs[@]}"; do
        if [ ! -d "${!_owner}" ]; then continue; fi
        find "${!_owner}" -type f \
            \( -name '*.pc' -o -name '*.cmake' -o -name '*.la' -o -path "${!outputDev}/bin/*-config" \) \
            -exec grep -qI '' {} \; -exec sed -Ei "${_edits[@]}" {} +
    done
}

# Repairs the relative symbolic links whose targets have moved to another output.
_repairLinks() {
    local _output _other _link _target
    for _output in "${_outputs[@]}"; do
        if [ ! -d "${!_output}" ]; then continue; fi
        while IFS= read -rd '' _link; do
            _target=$(realpath -m "$_link")
            for _other in "${_outputs[@]}"; do _target=${_target#"${!_other}"/}; done
            for _other in "${_outputs[@]}"; do
                if [ -e "${!_other}/$_target" ]; then ln -sfn "${!_other}/$_target" "$_link" && break; fi
            done
        done < <(find "${!_output}" -xtype l -print0)
    done
}

# Fails if two outputs refer to each other. The store would reject them too, but could not name the files.
# A reference inside a compressed file does not count, because the store drops it if it closes a cycle.
_checkCycles() {
    local _a _b _fileInA _fileInB
    for _a in "${_outputs[@]}"; do
        for _b in "${_outputs[@]}"; do
            if [[ $_a < $_b ]] && _fileInA=$(grep -rlsF "${!_b}" "${!_a}") && _fileInB=$(grep -rlsF "${!_a}" "${!_b}"); then
                _fileInA=${_fileInA%%$'\n'*} _fileInB=${_fileInB%%$'\n'*}
                _fail "the outputs '$_a' and '$_b' refer to each other: \$$_a${_fileInA#"${!_a}"} and \$$_b${_fileInB#"${!_b}"}" \
                    "move one of these with moveToOutput in postFixup, or use fewer outputs"
            fi
        done
    done
}
