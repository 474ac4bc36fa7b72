# Writes to the archive $1 what a report needs for the instrumented code in the file or folder $2: the
# compilers' notes, the sources, and their names. If there is no such code, it writes nothing.
# coverage/src/archive.rs has the format.

set -eo pipefail
shopt -s nullglob
export LC_ALL=C
archive=$1 installed=${2-} stage=$(mktemp -d -p "$tools")
trap 'rm -rf "$stage"' EXIT
mkdir "$stage"/{units,sources}

# What was compiled only to configure or to test is not installed, and so is left out.
gather() {
    local id file number=0 notes=("$tools"/kernel/*.gcno)
    for id in $(grep -rhoaE 'store-counters:[0-9a-f]{40}' "$installed" | sort -u); do
        id=$tools/notes/${id#*:}
        if [ -e "$id.map" ]; then notes+=("$id".{gcno,map}); fi
    done
    printf '%s\0' "${notes[@]}" | grep -z . | xargs -0r ln -t "$stage/units" || true
    while IFS= read -rd '' file; do
        if [[ $(readelf -h "$file" 2>/dev/null) != *Type:*@(EXEC|DYN)* || $file == *.a ]]; then continue; fi
        objcopy -j '__llvm_*' -j .note.gnu.build-id "$file" "$stage/units/$((number += 1)).elf" 2>/dev/null
    done < <(grep -rlZF __llvm_covfun "$installed" | sort -z)
}

# The paths in gcc's notes. LLVM compresses its own, so every file is taken that may be among them.
recorded() {
    local origin folders=(/build) programs=("$stage"/units/*.elf)
    find "$stage/units" -name '*.gcno' -exec grep -hazE '^/(build|nix/store|tmp)/' {} + || true
    if [ "${#programs[@]}" = 0 ]; then return; fi
    for origin in "${!places[@]}"; do
        if [ "$origin" != "$source" ] || [ ! -d /build/source ]; then folders+=("$origin"); fi
    done
    find "${folders[@]}" -type d -exec test -e {}/.cargo-checksum.json \; -prune -o \
        -type f -regextype egrep -regex '.*\.(rs|[ch](pp|xx|\+\+)?|cc|hh|inc|inl|ipp|tcc)' -print0
}

# Sets `name` to what the user calls the file $1, or to nothing if it is another package's.
find_name() {
    local origin twin rest=${1#/build/}
    for origin in "${!places[@]}"; do
        if [[ $1/ == "$origin"/* ]]; then name=${places[$origin]}${1#"$origin"} && return; fi
    done
    rest=${rest#source/}
    # A patch that moves lines makes it another file than the user's.
    if [[ -n $source && -n ${places[$source]+set} && -f $source/$rest ]] &&
        { cmp -s "$1" "$source/$rest" || [ "$(wc -l <"$1")" = "$(wc -l <"$source/$rest")" ]; }; then
        name=${places[$source]}/$rest
        return
    fi
    # The build may have copied it from anywhere.
    while IFS= read -r twin; do
        if [ -n "$twin" ] && cmp -s "$1" "$twin"; then find_name "$twin" && return; fi
    done <<<"${twins[${1##*/}]-}"
    case $1 in
        /nix/store/*/include/*) name= ;;
        /nix/store/*) name=$package/${1#/nix/store/*-} ;;
        /tmp/*) name=$package$1 ;;
        /build/*)
            # Or it builds in a copy of its own tree.
            twin=$rest
            while [[ $twin == */* ]] && twin=${twin#*/}; do
                if [ -f "/build/source/$twin" ] && cmp -s "$1" "/build/source/$twin"; then rest=$twin; fi
            done
            name=$package/${rest#"$top"}
            ;;
        *) name= ;;
    esac
}

declare -A places twins
while IFS=$'\t' read -r origin name; do
    if [ -z "$origin" ]; then continue; fi
    places[$origin]=$name
    while IFS= read -r twin; do
        if [ "$twin" = "$origin" ]; then key=$name; else key=$twin; fi
        twins[${key##*/}]+=$twin$'\n'
    done < <(find "$origin" -type f | sort)
done <<<"$origins"
# The one folder of a release's archive is no part of a name.
top=(/build/source/*)
if [[ ${#top[@]} = 1 && -d $top && -f $source ]]; then top=${top##*/}/; else top=; fi

if [ -n "$installed" ]; then
    gather
    if [ -z "$(ls "$stage/units")" ]; then exit; fi
fi
mapfile -d '' paths < <(recorded | grep -zv '[[:cntrl:]]' | sort -zu)
mapfile -d '' reals < <(printf '%s\0' "${paths[@]}" | grep -z . | xargs -0r realpath -zm)
kept=()
for at in "${!paths[@]}"; do
    if [ ! -f "${reals[at]}" ]; then continue; fi
    find_name "${reals[at]}"
    if [ -z "$name" ]; then continue; fi
    printf '%s\t%s\t%s\n' "${paths[at]}" "${reals[at]}" "${name#./}"
    kept+=("${reals[at]}")
done >"$stage/names"
printf '%s\0' "${kept[@]}" | grep -z . | sort -zu | xargs -0r cp --parents --no-preserve=mode -t "$stage/sources" || true
echo "$package" >"$stage/package"
tar -C "$stage" --sort=name --mtime=@1 --owner=0 --group=0 --mode=a+rX -cf - package names sources units | gzip -1n >"$archive"
touch "$tools/has-packed"
