# The part of the standard build script that configures a CMake project. It changes into CMake's build
# directory, so the later phases run there.

_cmakeConfigure() {
    local _flags=(
        -DCMAKE_INSTALL_PREFIX="$_prefix"
        -DCMAKE_BUILD_TYPE="${cmakeBuildType:-Release}"
        -DCMAKE_EXPORT_NO_PACKAGE_REGISTRY=ON
        --no-warn-unused-cli
    )
    # Many projects mishandle absolute installation directories. So those are passed only for the paths
    # that a program may have compiled in. outputs.sh moves all other files after the installation.
    if [ "${!outputLib}" = "$_prefix" ]; then
        _flags+=(-DCMAKE_INSTALL_LIBDIR=lib)
    else
        _flags+=(-DCMAKE_INSTALL_LIBDIR="${!outputLib}/lib" -DCMAKE_INSTALL_LOCALEDIR="${!outputLib}/share/locale")
    fi
    if [ -z "${doCheck-}" ]; then _flags+=(-DBUILD_TESTING=OFF); fi
    if _has ninja && [ -z "${dontUseNinjaBuild-}" ]; then local -x CMAKE_GENERATOR=Ninja; fi
    concatTo _flags cmakeFlags cmakeFlagsArray
    local _source=$PWD
    mkdir -p "${cmakeBuildDir:=build}"
    cd "$cmakeBuildDir"
    _run cmake "${cmakeDir:-$_source}" "${_flags[@]}"
}
