# Runs in the place of the program $1: rustc, clang, strip or dpkg-deb.

real=$1
shift
has() { [[ $kinds == *" $1 "* ]]; }
runtime=("$tools/counters.o" -Wl,--build-id=sha1)

rustc() {
    local word previous= words=() added=(-Cdebuginfo=2 -Cstrip=none -Cforce-frame-pointers=yes)
    # Cargo caps the lints of other people's crates, and sets NUM_JOBS for build scripts.
    if [[ " $* " != *".rs "* || -n ${NUM_JOBS-} ]]; then exec "$real" "$@"; fi
    for word; do
        case $word in --cap-lints* | --print* | build_script_* | proc-macro) exec "$real" "$@" ;; esac
        # The notes need the real paths.
        if [[ $word != --remap-path-prefix* && $previous != --remap-path-prefix ]]; then words+=("$word"); fi
        previous=$word
    done
    if has debug; then added+=(-Copt-level=0); fi
    if has coverage; then
        added+=(-Cinstrument-coverage -Zcoverage-options=branch -Zno-profiler-runtime)
        added+=(-Cllvm-args=-runtime-counter-relocation "${runtime[@]/#/-Clink-arg=}")
    fi
    if has asan; then added+=(-Zsanitizer=address -Zexternal-clangrt); fi
    RUSTC_BOOTSTRAP=1 exec "$real" "${words[@]}" "${added[@]}"
}

clang() {
    local added=(-Qunused-arguments) words=() word
    if [[ " $* " == *" "@(-D__KERNEL__|-m32|-)" "* ]]; then exec "$real" "$@"; fi
    for word; do
        case $word in
            -ffile-prefix-map=*) words+=(-f{macro,debug}-prefix-map="${word#*=}") ;;
            -fcoverage-prefix-map=* | -fcoverage-compilation-dir=* | -ffile-compilation-dir=*) ;;
            *) words+=("$word") ;;
        esac
    done
    # gcc's libraries serve clang's checks too, but for these two.
    if has asan || has ubsan; then added+=(-fno-sanitize-link-runtime -fno-sanitize=function,vptr); fi
    if has coverage; then
        # Given in this way, they do not have clang link its own runtime.
        added+=(-Xclang -fprofile-instrument=clang -Xclang -fcoverage-mapping -Xclang -fprofile-update=atomic)
        added+=(-mllvm -runtime-counter-relocation)
        if [[ " $* " != *" "@(-c|-S|-E|-M|-MM|-r|-v|--version)" "* ]]; then added+=(-x none "${runtime[@]}"); fi
    fi
    _compileWithFlags "${added[@]}"
}

# A Debian package carries the notes of what is in it.
dpkg_deb() {
    local folder=${*: -2:1}
    if has coverage && [[ " $* " == *" "@(-b|--build)" "* && -d $folder/DEBIAN ]]; then
        "$tools/pack" "$tools/$$.tar.gz" "$folder" || exit
        if [ -e "$tools/$$.tar.gz" ]; then
            folder=$folder/usr/share/store-coverage/$(sed -n 's/^Package: *//p' "$folder/DEBIAN/control").tar.gz
            install -Dm644 "$tools/$$.tar.gz" "$folder" || exit
        fi
    fi
    exec "$real" "$@"
}

case ${real##*/} in
    rustc) rustc "$@" ;;
    clang*) clang "$@" ;;
    dpkg-deb) dpkg_deb "$@" ;;
    strip) if [[ " $* " == *" "@(-o*|-V|--version|--help)" "* ]]; then exec "$real" "$@"; fi ;;
esac
