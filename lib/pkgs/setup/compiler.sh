# The part of the standard build script that wraps Debian's compilers. The wrappers add the build's flags
# and run-time library paths (rpaths), whatever the build system does with CFLAGS and LDFLAGS.

_wrappers=/tmp/.compilers

# Writes a wrapper for each installed compiler, and puts the wrappers on the PATH before /usr.
_wrapCompilers() {
    local _compiler _found=()
    for _compiler in /usr/bin/{,x86_64-linux-gnu-}{cc,c++,gcc,g++,clang,clang++}; do
        if [ -x "$_compiler" ]; then _found+=("$_compiler"); fi
    done
    if [ "${#_found[@]}" = 0 ]; then return; fi
    mkdir -p "$_wrappers"
    for _compiler in "${_found[@]}"; do
        {
            echo "#!$BASH"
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

# This function is the body of every wrapper. $1 is the directory in which the package's own libraries
# will be installed, $2 is the real compiler, and the rest are the compiler's arguments. If the command
# links against one of the package's own shared libraries, $1 is added to the rpath.
_compile() {
    local own_libraries=$1 compiler=$2 is_linking=1 is_dynamic=1 has_input= is_padded=
    local argument previous= directory directories=() flags=() paths=()
    shift 2
    IFS=: read -ra directories <<<"${LD_RUN_PATH-}"
    for argument; do
        if [ "$previous" = -L ]; then argument=-L$argument; fi
        case $argument in
            -c | -S | -E | -M | -MM | -fsyntax-only | *-header) is_linking= ;;
            -Wl,-rpath,*:) is_padded=1 ;;
            -r | -static | -static-pie) is_dynamic= ;;
            -L"$own_libraries"* | "$own_libraries"/*) directories+=("$own_libraries") ;;
            -L/usr/* | -L/lib* | -L/nix/store/* | /usr/*.so* | /lib*.so* | /nix/store/*.so*) ;;
            -L?*) if compgen -G "${argument#-L}/*.so" >/dev/null; then directories+=("$own_libraries"); fi ;;
            -?*) ;;
            *.so | *.so.*) if [ "$previous" != -o ]; then directories+=("$own_libraries"); fi ;;
        esac
        case $argument in -?* | *.h | *.hpp) ;; *) [ "$previous" = -o ] || has_input=1 ;; esac
        previous=$argument
    done
    set -f
    # Linker flags are added only if there is an input file. Otherwise `cc -v` would try to link.
    if [ -n "$is_linking" ] && [ -n "$has_input" ]; then
        flags=(${NIX_CFLAGS_LINK-})
        for argument in ${NIX_LDFLAGS-}; do flags+=(-Xlinker "$argument"); done
        # During installation, CMake and Meson remove the rpath entries that they added themselves. The
        # trailing slash keeps our entries from matching theirs.
        for directory in ${is_dynamic:+"${directories[@]}"}; do paths+=("-Wl,-rpath,$directory/"); done
    fi
    # CMake pads its rpath with colons. If entries of ours followed the padding, the installed program would
    # have an empty entry, which means the current directory.
    if [ -n "$is_padded" ]; then set -- "${paths[@]}" "$@"; else set -- "$@" "${paths[@]}"; fi
    exec "$compiler" "$@" ${NIX_CFLAGS_COMPILE-} "${flags[@]}"
}
