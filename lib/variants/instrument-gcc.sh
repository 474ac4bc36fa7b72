# Runs in the place of one of gcc's own programs, $1: a compiler proper, or the linker.

part=$1
shift
real=$(COMPILER_PATH= "${COLLECT_GCC:-/usr/bin/gcc}" -print-prog-name="$part")
words=() output= previous= is_piped= is_kernel= is_counted= has_libc=
for word; do
    case $part:$word in
        *:-m32 | *:-m16 | *:-mx32 | *:elf_i386 | collect2:-r) exec "$real" "$@" ;;
        collect2:-s | collect2:-S | collect2:--strip-all | collect2:--strip-debug) continue ;;
        collect2:-lc) has_libc=1 ;;
        cc1*:-fprofile-generate* | cc1*:-fprofile-use*) continue ;;
        cc1*:-) if [ "$previous" != -o ]; then is_piped=1; fi ;;
        cc1*:__KERNEL__) is_kernel=1 ;;
        cc1*:-fprofile-arcs) is_counted=1 ;;
    esac
    if [ "$previous" = -o ]; then output=$word; fi
    words+=("$word") previous=$word
done

if [ "$part" = collect2 ]; then
    if [ -z "$has_libc" ]; then exec "$real" "${words[@]}"; fi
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
# Without a seed, the notes have the time in them.
noting=(-ftest-coverage -fprofile-abs-path "-fprofile-note=$work.gcno" "-frandom-seed=$PWD")
if [ -n "$is_kernel" ]; then
    # The kernel's configuration says what is counted, and the kernel shows that in debugfs.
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

# Gathers the counters behind one header, and lists whose they are.
LC_ALL=C awk -v id="$id" -v map="$work.map" -v runtime="$tools/counters.s" '
    $1 == ".local" && $2 ~ /^__gcov0\./ { next }
    ($1 == ".comm" || $1 == ".largecomm") && $2 ~ /^__gcov0\./ {
        split($2, field, ",")
        symbols = symbols field[1] ":\n.zero " field[2] "\n"
        print substr(field[1], 9), field[2] / 8 >map
        count += field[2] / 8
        next
    }
    /^__gcov0\..*:$/ { print "store: cannot move the counters " $0 >"/dev/stderr"; exit 1 }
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
