# Wraps one of gcc's internal programs, to add the flags of a package's variants. $1 is the program: cc1 or
# cc1plus, which compile C and C++, or collect2, which links.
#
# setup.sh creates the wrappers, and defines `tools` (a work directory), `kinds` (the variants), `flags`,
# `links`, `last` and `_compileWithFlags`. For coverage, this script also rewrites the assembly so that
# all counters lie in one section, which counters.c maps onto a shared file.

part=$1
shift
real=$(COMPILER_PATH= "${COLLECT_GCC:-/usr/bin/gcc}" -print-prog-name="$part")
words=() output= previous= is_piped= is_kernel= is_counted= has_libc= has_runtime=
for word; do
    case $part:$word in
        *:-m32 | *:-m16 | *:-mx32 | *:elf_i386 | collect2:-r) exec "$real" "$@" ;;
        collect2:-s | collect2:-S | collect2:--strip-all | collect2:--strip-debug) continue ;;
        collect2:-lc) has_libc=1 ;;
        collect2:"$tools/counters.o") has_runtime=1 ;;
        cc1*:-fprofile-generate* | cc1*:-fprofile-use* | cc1*:-fprofile-prefix-map=*) continue ;;
        # Coverage notes have to contain the real paths of the sources.
        cc1*:-ffile-prefix-map=*) words+=(-f{macro,debug}-prefix-map="${word#*=}") && continue ;;
        cc1*:-) if [ "$previous" != -o ]; then is_piped=1; fi ;;
        cc1*:__KERNEL__) is_kernel=1 ;;
        cc1*:-fprofile-arcs) is_counted=1 ;;
    esac
    if [ "$previous" = -o ]; then output=$word; fi
    words+=("$word") previous=$word
done

if [ "$part" = collect2 ]; then
    if [ -z "$has_libc" ]; then exec "$real" "${words[@]}"; fi
    # Some of the object files may come from clang, and those need the coverage runtime for LLVM.
    if [[ -z $has_runtime && -e $tools/counters.o ]] && compgen -G "$tools/bin/clang*" >/dev/null; then
        words+=("$tools/counters.o" --build-id=sha1)
    fi
    # A sanitizer's library has to come before the C library.
    links=("${links[@]#-Wl,}")
    exec "$real" ${links[@]//,/ } "${words[@]}"
elif [[ -n $is_piped || -n $is_kernel && (-z $is_counted || $kinds != *" coverage "*) ]]; then
    exec "$real" "$@"
elif [[ " $* " == *" -E "* || -z $output || $output == /dev/null ]]; then
    exec "$real" "${words[@]}" "${flags[@]}" "${last[@]}"
fi

work=$tools/notes/work.$$
trap 'rm -f "$work".*' EXIT
# Without a random seed, gcc writes the time into the notes, and the build would not be reproducible.
noting=(-ftest-coverage -fprofile-abs-path "-fprofile-note=$work.gcno" "-frandom-seed=$PWD")
if [ -n "$is_kernel" ]; then
    # The kernel's own configuration selects the files to instrument, and it exposes their counters in debugfs.
    "$real" "$@" "${noting[@]}" || exit
    id=$(sha1sum <"$work.gcno") && mv "$work.gcno" "$tools/kernel/${id%% *}.gcno"
    exit
fi

for at in "${!words[@]}"; do
    if [ "${words[at]}" = -o ]; then words[at + 1]=$work.s; fi
done
# The counters stay plain local symbols, and nothing registers them with libgcov.
counting=("${noting[@]}" -fprofile-arcs -fprofile-update=atomic -fprofile-info-section=.store.unused)
counting+=(-fno-data-sections -fzero-initialized-in-bss)
if [[ $kinds != *" coverage "* ]]; then counting=(); fi
_compileWithFlags "${counting[@]}" || exit
if [ ! -e "$work.s" ]; then exit 0; fi
if [ "$output" != - ]; then exec >"$output"; fi
if [ "${#counting[@]}" = 0 ]; then cat "$work.s"; exit; fi
id=$(cat "$work".{s,gcno} 2>/dev/null | sha1sum)
id=${id%% *}

# Moves the counters into the section store_counters, after a header that identifies this compilation
# unit. The map file lists each function with the number of its counters.
LC_ALL=C awk -v id="$id" -v map="$work.map" -v runtime="$tools/counters.s" '
    function gather(symbol, size) {
        symbols = symbols symbol ":\n.zero " size "\n"
        print substr(symbol, 9), size / 8 >map
        count += size / 8
    }
    $1 == ".local" && $2 ~ /^__gcov0\./ { next }
    ($1 == ".comm" || $1 == ".largecomm") && $2 ~ /^__gcov0\./ {
        split($2, field, ",")
        gather(field[1], field[2])
        next
    }
    # With AddressSanitizer, the counters have guard zones around them. Those copies stay, renamed and unused.
    $1 == ".size" && $2 ~ /^__gcov0\./ {
        symbol = substr($2, 1, length($2) - 1)
        guarded[symbol] = guarded[symbol ":"] = 1
        gather(symbol, $3)
    }
    $1 in guarded || $1 == ".quad" && $2 in guarded { sub(/__gcov0/, "__store0") }
    /__gcov_/ && $1 != ".string" && $1 != ".ascii" {
        sub(/__gcov_merge_add$/, "0")
        if ($0 ~ /__gcov_(fork|exec[lv][ep]?)/) sub(/__gcov_/, "")
    }
    { print }
    END {
        if (!count) exit
        printf ".section store_counters,\"aw\",@progbits\n.balign 4096\n"
        printf ".string \"store-counters:%s\"\n.quad %d\n%s.balign 4096\n", id, count, symbols
        while ((getline line <runtime) > 0) print line
    }
' "$work.s" || exit
if [ -e "$work.map" ]; then
    mv "$work.gcno" "$tools/notes/$id.gcno"
    mv "$work.map" "$tools/notes/$id.map"
fi
