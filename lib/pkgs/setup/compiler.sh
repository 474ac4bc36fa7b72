# Stands between a build system and Debian's compilers, so that flags reach them whatever the build
# system does with CFLAGS and LDFLAGS.

_wrappers=/tmp/.compilers

_wrapCompilers() {
    local _compiler _found=()
    for _compiler in /usr/bin/{,x86_64-linux-gnu-}{cc,c++,gcc,g++,clang,clang++}; do
        if [ -x "$_compiler" ]; then _found+=("$_compiler"); fi
    done
    if [ "${#_found[@]}" = 0 ]; then return; fi
    mkdir -p "$_wrappers"
    for _compiler in "${_found[@]}"; do
        {
            echo '#!/bin/bash'
            declare -f _compile
            echo "_compile ${!outputLib@Q}/lib $_compiler \"\$@\""
        } >"$_wrappers/${_compiler##*/}"
    done
    chmod +x "$_wrappers"/*
    if [ -e "$_wrappers/gcc" ]; then export CC=${CC:-gcc}; fi
    if [ -e "$_wrappers/g++" ]; then export CXX=${CXX:-g++}; fi
    PATH=${PATH/"$_wrappers:"/}
    PATH=${PATH/\/usr\/sbin:/$_wrappers:/usr/sbin:}
}

# The whole of a wrapper. $1 is where the package's own libraries will be, and $2 the compiler.
_compile() {
    local own=$1 compiler=$2 links=1 dynamic=1 operand= padded=
    local word previous= folder folders=() flags=() paths=()
    shift 2
    IFS=: read -ra folders <<<"${LD_RUN_PATH-}"
    for word; do
        if [ "$previous" = -L ]; then word=-L$word; fi
        case $word in
            -c | -S | -E | -M | -MM | -fsyntax-only | *-header) links= ;;
            -Wl,-rpath,*:) padded=1 ;;
            -r | -static | -static-pie) dynamic= ;;
            -L"$own"* | "$own"/*) folders+=("$own") ;;
            -L/usr/* | -L/lib* | -L/nix/store/* | /usr/*.so* | /lib*.so* | /nix/store/*.so*) ;;
            -L?*) if compgen -G "${word#-L}/*.so" >/dev/null; then folders+=("$own"); fi ;;
            -?*) ;;
            *.so | *.so.*) if [ "$previous" != -o ]; then folders+=("$own"); fi ;;
        esac
        case $word in -?* | *.h | *.hpp) ;; *) [ "$previous" = -o ] || operand=1 ;; esac
        previous=$word
    done
    set -f
    # With a flag for the linker, `cc -v` would try to link.
    if [ -n "$links" ] && [ -n "$operand" ]; then
        flags=(${NIX_CFLAGS_LINK-})
        for word in ${NIX_LDFLAGS-}; do flags+=(-Xlinker "$word"); done
        # When they install, CMake and Meson remove the folders that they added themselves. The
        # slash tells these apart from theirs.
        for folder in ${dynamic:+"${folders[@]}"}; do paths+=("-Wl,-rpath,$folder/"); done
    fi
    # CMake pads its path with colons. Unless that is the end of the path, installing leaves an empty
    # entry, which stands for the current folder.
    if [ -n "$padded" ]; then set -- "${paths[@]}" "$@"; else set -- "$@" "${paths[@]}"; fi
    exec "$compiler" "$@" ${NIX_CFLAGS_COMPILE-} "${flags[@]}"
}
