# Sets up the build of a package that has variants, such as `coverage` or `asan`. The standard build script
# sources this file. It wraps the compilers in the scripts instrument-gcc.sh and instrument-others.sh,
# which add the variants' flags whatever the package's build system does.

_tools=/tmp/.variants
mkdir -p "$_tools"/{bin,gcc,notes,kernel}

# Creates the program $_tools/$1. The program loads the file `settings`, and then runs the script $2 with
# the remaining arguments followed by its own.
_addTool() {
    local _first=("${@:3}")
    printf '#!/bin/bash\nsource %q\nset -- %s "$@"\nsource %q\n' "$_tools/settings" "${_first[*]@Q}" "$2" >"$_tools/$1"
    chmod +x "$_tools/$1"
}

# Runs the compiler `real` with the build's arguments `words`, the variants' `flags`, this function's
# arguments, and the user's `variantFlags`, which are in `last`. It fails only if the build's arguments
# alone would fail, because a configure script may rely on the exit status.
_compileWithFlags() {
    local diagnostics
    if { diagnostics=$("$real" "${words[@]}" "${flags[@]}" "$@" "${last[@]}" 2>&1 >&3); } 3>&1; then
        if [ -n "$diagnostics" ]; then echo "$diagnostics" >&2; fi
        return
    fi
    "$real" "${words[@]}" || return
    # Only our flags made it fail. They may have caused a warning under -Werror, or the code may need the optimiser.
    "$real" "${words[@]}" "${flags[@]}" -w "$@" "${last[@]}" 2>/dev/null ||
        "$real" "${words[@]}" "${flags[@]/#-O0/-w}" "$@" "${last[@]}"
}

# Compiles counters.c, the coverage runtime. For LLVM it becomes an object file. For gcc it becomes
# assembly that is appended to every compiled file, in a COMDAT group so that the linker keeps one copy.
_prepareCounters() {
    local _flags=(-O1 -fPIC -ffreestanding -fno-stack-protector -fno-asynchronous-unwind-tables -x c "$_countersSource")
    local _group=,store_share_counters,comdat
    /usr/bin/gcc -DLLVM -c -o "$_tools/counters.o" "${_flags[@]}"
    {
        echo .att_syntax
        /usr/bin/gcc -S -o - "${_flags[@]}" | sed -E '/^\s*\.(file|ident)\b/d; s/\.L/.Lstore/g
            s/^\s*\.text$/.section .text.store,"axG",@progbits'$_group'/
            s/^\s*\.section\s+\.rodata.*/.section .rodata.store,"aG",@progbits'$_group'/
            s/^\s*\.section\s+\.init_array.*/.section .init_array.00001,"awG",@init_array'$_group/
    } >"$_tools/counters.s"
}

# Adds the compiler's coverage notes and the sources to each output that has instrumented code.
_keepNotes() {
    local _output _found=
    for _output in "${_outputs[@]}"; do
        _output=${!_output}
        if [ ! -e "$_output" ] || [ -L "$_output" ]; then continue; fi
        "$_tools/pack" "$_tools/notes.tar.gz" "$_output"
        if [ ! -e "$_tools/notes.tar.gz" ]; then continue; fi
        chmod u+w "$_output"
        if [ -d "$_output" ]; then
            install -Dm644 "$_tools/notes.tar.gz" "$_output/nix-support/coverage.tar.gz"
        else
            objcopy --add-section .store.coverage="$_tools/notes.tar.gz" "$_output"
        fi
        rm "$_tools/notes.tar.gz"
    done
    if [ ! -e "$_tools/has-packed" ] && [ -d "${!_mainOutput}" ]; then
        # An empty archive lets the coverage report say that the package has no instrumented code.
        "$_tools/pack" "$_tools/notes.tar.gz"
        install -Dm644 "$_tools/notes.tar.gz" "${!_mainOutput}/nix-support/coverage.tar.gz"
    fi
}

_setUpVariants() {
    local kinds=" $__variants " tools=$_tools package=${pname:-${name%%-[0-9]*}} origins=${__origins-} source=${src-}
    local flags=() links=() last=() _name _next
    concatTo last variantFlags
    flags=(-g -fno-omit-frame-pointer)
    if [[ $kinds == *" "@(coverage|debug)" "* ]]; then flags+=(-O0 -U_FORTIFY_SOURCE -fno-lto); fi
    if [[ $kinds == *" asan "* ]]; then flags+=(-fsanitize=address -U_FORTIFY_SOURCE -fno-lto); fi
    if [[ $kinds == *" ubsan "* ]]; then flags+=(-fsanitize=undefined -fno-lto); fi
    concatTo links _sanitizerFlags
    declare -p kinds tools package origins source flags links last >"$_tools/settings"
    declare -f _compileWithFlags >>"$_tools/settings"

    if [[ $kinds == *" coverage "* ]]; then
        if [ -x /usr/bin/gcc ]; then _prepareCounters; fi
        _addTool pack "$_packScript"
        _afterBuildHooks+=(_keepNotes)
    fi
    # gcc looks for its compilers and linker in COMPILER_PATH, by whatever name or path it is called.
    for _name in cc1 cc1plus collect2; do _addTool "gcc/$_name" "$_gccScript" "$_name"; done
    export COMPILER_PATH=$_tools/gcc
    for _name in "$_wrappers"/*; do sed -i "1a export COMPILER_PATH=$_tools/gcc" "$_name"; done
    for _name in rustc strip dpkg-deb /usr/bin/clang{,++}{,-[0-9]*}; do
        _name=${_name##*/}
        if _next=$(type -P "$_name"); then _addTool "bin/$_name" "$_othersScript" "$_next"; fi
    done
    PATH=$_tools/bin:$PATH
    unset dontStrip
}

_setUpVariants
