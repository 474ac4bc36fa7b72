# From `src` or `srcs` to a patched, writable folder.

# The name of a file without the hash that the store put before it.
stripHash() {
    local _name=${1%/}
    if [ "${_name%/*}" = "$NIX_STORE" ]; then echo "${_name#"$NIX_STORE"/*-}"; else echo "${_name##*/}"; fi
}

# Extracts an archive into the current folder, or copies anything else there.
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

# Gives all files one time, so that make regenerates nothing that a release ships, such as
# `configure`. Compiled files are older, since nothing says which sources they came from.
_levelTimes() {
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
        _levelTimes "${_made[@]}"
        if [ -n "${setSourceRoot-}" ]; then runHook setSourceRoot; fi
        _enter "${sourceRoot:=$_top}"
    fi
    runHook postUnpack
}

# The folder may be named from the top of an archive.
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
