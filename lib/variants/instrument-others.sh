# Wraps rustc, clang, strip or dpkg-deb, to apply a package's variants. $1 is the real program.
#
# setup.sh creates the wrappers, and defines `tools` (a work directory), `kinds` (the variants) and
# `_compileWithFlags`. The wrapper of strip does nothing, so that debugging information is kept.

real=$1
shift
has() { [[ $kinds == *" $1 "* ]]; }
runtime=("$tools/counters.o" -Wl,--build-id=sha1)

rustc() {
    local word previous= words=() added=(-Cdebuginfo=2 -Cstrip=none -Cforce-frame-pointers=yes)
    # Dependencies and build scripts are not instrumented. Cargo passes --cap-lints for a dependency, and
    # sets NUM_JOBS while a build script runs.
    if [[ " $* " != *".rs "* || -n ${NUM_JOBS-} ]]; then exec "$real" "$@"; fi
    for word; do
        case $word in --cap-lints* | --print* | build_script_* | proc-macro) exec "$real" "$@" ;; esac
        # Coverage notes have to contain the real paths of the sources.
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
    # gcc's sanitizer libraries work for clang too, except for the checks `function` and `vptr`.
    if has asan || has ubsan; then added+=(-fno-sanitize-link-runtime -fno-sanitize=function,vptr); fi
    if has coverage; then
        # Passing these flags through -Xclang keeps clang from linking its own profiling runtime.
        added+=(-Xclang -fprofile-instrument=clang -Xclang -fcoverage-mapping -Xclang -fprofile-update=atomic)
        added+=(-mllvm -runtime-counter-relocation)
        if [[ " $* " != *" "@(-c|-S|-E|-M|-MM|-r|-v|--version)" "* ]]; then added+=(-x none "${runtime[@]}"); fi
    fi
    _compileWithFlags "${added[@]}"
}

# Adds the coverage notes for a Debian package's programs to that package, before it is packed.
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
