# CMake. The later phases run in its build folder.

_cmakeConfigure() {
    local _flags=(
        -DCMAKE_INSTALL_PREFIX="$_prefix"
        -DCMAKE_BUILD_TYPE="${cmakeBuildType:-Release}"
        -DCMAKE_EXPORT_NO_PACKAGE_REGISTRY=ON
        --no-warn-unused-cli
    )
    # Many projects mishandle an absolute folder here, so one is given only where a program may have
    # to know it. The rest is moved afterwards.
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
