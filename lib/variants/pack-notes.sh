# Packs what a coverage report needs for the instrumented code in the file or directory $2 into the
# archive $1: the compilers' notes, the source files, and the names to show for them. If $2 has no
# instrumented code, nothing is written. coverage/src/archive.rs describes the format.
#
# setup.sh defines `tools` (a work directory), `package` (its name), `source` (its `src`) and `origins`.
# Each line of `origins` has the store path of a source and that source's path in the user's repository.

set -eo pipefail
shopt -s nullglob
export LC_ALL=C
archive=$1 installed=${2-} stage=$(mktemp -d -p "$tools")
trap 'rm -rf "$stage"' EXIT
mkdir "$stage"/{units,sources}

# Collects the notes of the installed code. Code that was compiled only to configure or test the package
# is left out.
collect_notes() {
    local id file number=0 notes=("$tools"/kernel/*.gcno "$tools"/notes/*.lcov)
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

# Prints the paths of the source files that the notes mention. LLVM compresses its list of paths, so for
# LLVM this prints every source file that could be on the list.
list_source_paths() {
    local origin folders=(/build) programs=("$stage"/units/*.elf)
    find "$stage/units" -name '*.gcno' -exec grep -hazE '^/(build|nix/store|tmp)/' {} + || true
    # The `.lcov` notes of Python and JavaScript call a file /HASH/../PATH. That is another way to write PATH, which
    # tells the file apart from one of another package that was built at the same path.
    find "$stage/units" -name '*.lcov' -exec sed -n 's/^SF://p' {} + | tr '\n' '\0'
    if [ "${#programs[@]}" = 0 ]; then return; fi
    for origin in "${!repository_paths[@]}"; do
        if [ "$origin" != "$source" ] || [ ! -d /build/source ]; then folders+=("$origin"); fi
    done
    find "${folders[@]}" -type d -exec test -e {}/.cargo-checksum.json \; -prune -o \
        -type f -regextype egrep -regex '.*\.(rs|[ch](pp|xx|\+\+)?|cc|hh|inc|inl|ipp|tcc)' -print0
}

# Sets `name` to the path that reports show for the source file $1, or to the empty string if the file
# belongs to another package.
find_name() {
    local origin candidate rest=${1#/build/}
    for origin in "${!repository_paths[@]}"; do
        if [[ $1/ == "$origin"/* ]]; then name=${repository_paths[$origin]}${1#"$origin"} && return; fi
    done
    rest=${rest#source/}
    # A patched file still counts as the user's file, unless the patch has changed the number of lines.
    if [[ -n $source && -n ${repository_paths[$source]+set} && -f $source/$rest ]] &&
        { cmp -s "$1" "$source/$rest" || [ "$(wc -l <"$1")" = "$(wc -l <"$source/$rest")" ]; }; then
        name=${repository_paths[$source]}/$rest
        return
    fi
    # The build may have copied the file, so look for an identical source file of the same name.
    while IFS= read -r candidate; do
        if [ -n "$candidate" ] && cmp -s "$1" "$candidate"; then find_name "$candidate" && return; fi
    done <<<"${sources_by_name[${1##*/}]-}"
    case $1 in
        /nix/store/*/include/*) name= ;;
        /nix/store/*) name=$package/${1#/nix/store/*-} ;;
        /tmp/*) name=$package$1 ;;
        /build/*)
            # The package may be built in a copy of its source tree. If so, the original's path is used.
            candidate=$rest
            while [[ $candidate == */* ]] && candidate=${candidate#*/}; do
                if [ -f "/build/source/$candidate" ] && cmp -s "$1" "/build/source/$candidate"; then rest=$candidate; fi
            done
            name=$package/${rest#"$top"}
            ;;
        *) name= ;;
    esac
}

# `repository_paths` maps each source's store path to its path in the repository. `sources_by_name` maps
# a file name to all source files that have this name, one on each line.
declare -A repository_paths sources_by_name
while IFS=$'\t' read -r origin name; do
    if [ -z "$origin" ]; then continue; fi
    repository_paths[$origin]=$name
    while IFS= read -r candidate; do
        if [ "$candidate" = "$origin" ]; then key=$name; else key=$candidate; fi
        sources_by_name[${key##*/}]+=$candidate$'\n'
    done < <(find "$origin" -type f | sort)
done <<<"$origins"
# If the source is an archive with a single top directory, names leave that directory out.
top=(/build/source/*)
if [[ ${#top[@]} = 1 && -d $top && -f $source ]]; then top=${top##*/}/; else top=; fi

if [ -n "$installed" ]; then
    collect_notes
    if [ -z "$(ls "$stage/units")" ]; then exit; fi
fi
mapfile -d '' paths < <(list_source_paths | grep -zv '[[:cntrl:]]' | sort -zu)
mapfile -d '' real_paths < <(printf '%s\0' "${paths[@]}" | grep -z . | xargs -0r realpath -zm)
kept=()
for index in "${!paths[@]}"; do
    if [ ! -f "${real_paths[index]}" ]; then continue; fi
    find_name "${real_paths[index]}"
    if [ -z "$name" ]; then continue; fi
    printf '%s\t%s\t%s\n' "${paths[index]}" "${real_paths[index]}" "${name#./}"
    kept+=("${real_paths[index]}")
done >"$stage/names"
printf '%s\0' "${kept[@]}" | grep -z . | sort -zu | xargs -0r cp --parents --no-preserve=mode -t "$stage/sources" || true
echo "$package" >"$stage/package"
tar -C "$stage" --sort=name --mtime=@1 --owner=0 --group=0 --mode=a+rX -cf - package names sources units | gzip -1n >"$archive"
touch "$tools/has-packed"
