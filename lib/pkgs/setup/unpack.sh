# The unpack and patch phases of the standard build script. They turn the attribute `src` or `srcs` into a
# writable directory, change into it, and apply the `patches`.

# Prints the name of the file $1, without the hash that starts the name of a store object.
stripHash() {
    local _name=${1%/}
    if [ "${_name%/*}" = "$NIX_STORE" ]; then echo "${_name#"$NIX_STORE"/*-}"; else echo "${_name##*/}"; fi
}

# Extracts the archive $1 into the current directory. Any other file or directory is copied there.
unpackFile() {
    if [ -d "$1" ]; then
        cp -RT "$1/" "$(stripHash "$1")"
        return
    fi
    case $1 in
        *.zip)
            _need unzip unzip "$(stripHash "$1")"
            unzip -qo "$1"
            ;;
        *.tar | *.tar.* | *.tgz | *.tbz | *.tbz2 | *.txz | *.tzst | *.crate)
            case $1 in
                *.zst | *.tzst) _need zstd zstd "$(stripHash "$1")" ;;
                *.xz | *.txz | *.lzma) _need xz xz-utils "$(stripHash "$1")" ;;
                *.bz2 | *.tbz | *.tbz2) _need bzip2 bzip2 "$(stripHash "$1")" ;;
                *.lz) _need lzip lzip "$(stripHash "$1")" ;;
            esac
            tar -xf "$1" --no-same-owner --warning=no-timestamp
            ;;
        *) cp "$1" "$(stripHash "$1")" ;;
    esac
}

# Gives all files the same modification time, so that make does not regenerate the files that a release
# ships, such as `configure`. Compiled files get an older time, so that make does rebuild them: they may
# have come from other sources.
_resetTimes() {
    find "$@" -exec touch -hd "@$SOURCE_DATE_EPOCH" {} +
    find "$@" -type f \( -name '*.[oa]' -o -name '*.l[oa]' \) -exec touch -d @86400 {} +
    { LC_ALL=C find "$@" -type f -perm -u+x -exec grep -lZsaP -m1 '\A\x7fELF' {} + || true; } |
        xargs -0r touch -d @86400
}

unpackPhase() {
    runHook preUnpack
    local _sources=() _source _made=() _top=
    concatTo _sources srcs
    if [ -d "${src-}" ]; then
        cp -RT "$src/" source
        _made=(source) _top=source
    elif [ -n "${src-}" ]; then
        mkdir source
        (cd source; unpackFile "$src")
        _made=(source/*) _top=source
        if [ "${#_made[@]}" = 1 ] && [ -d "${_made[0]}" ]; then _top=${_made[0]}; fi
        _made=(source)
    elif [ "${#_sources[@]}" != 0 ]; then
        for _source in "${_sources[@]}"; do
            unpackFile "$_source"
            chmod -R u+w .
        done
        _made=(*/) _top=.
        if [ "${#_made[@]}" = 1 ]; then _top=${_made[0]%/}; fi
        _made=(.)
    elif [ -d source ]; then
        _made=(source) _top=source
    fi
    if [ -n "$_top" ]; then
        chmod -R u+w "${_made[@]}"
        _resetTimes "${_made[@]}"
        if [ -n "${setSourceRoot-}" ]; then runHook setSourceRoot; fi
        _enter "${sourceRoot:=$_top}"
    fi
    runHook postUnpack
}

# Changes into the source root $1. Its name may be relative to the build directory or to the unpacked archive.
_enter() {
    if [ -d "$1" ]; then
        cd "$1"
    elif [ -d "source/$1" ]; then
        cd "source/$1"
    else
        local _folders=(*/ source/*/)
        _fail "sourceRoot is '$1', and there is no such folder" "there are: ${_folders[*]}"
    fi
}

patchPhase() {
    runHook prePatch
    local _patches=() _flags=() _patch
    concatTo _patches patches
    concatTo _flags patchFlags
    for _patch in "${_patches[@]}"; do
        echo "applying $(stripHash "$_patch")"
        case $_patch in
            *.gz) gzip -dc "$_patch" ;;
            *.xz) xz -dc "$_patch" ;;
            *.bz2) bzip2 -dc "$_patch" ;;
            *) cat "$_patch" ;;
        esac | patch "${_flags[@]:--p1}"
    done
    runHook postPatch
}
