# The part of the standard build script that configures, tests and installs a Meson project. Configuring
# changes into Meson's build directory, so the later phases run there.

_mesonConfigure() {
    local _flags=(
        --prefix="$_prefix" --libdir="${!outputLib}/lib" --localedir="${!outputLib}/share/locale"
        --buildtype="${mesonBuildType:-release}" --wrap-mode="${mesonWrapMode:-nodownload}"
        ${mesonAutoFeatures:+--auto-features="$mesonAutoFeatures"}
    )
    local _given=() _flag _default
    concatTo _given mesonFlags mesonFlagsArray
    # Meson refuses an option that is given both as --NAME and as -DNAME.
    for _flag in "${_given[@]}"; do
        _flag=${_flag%%=*}
        for _default in "${!_flags[@]}"; do
            if [[ ${_flags[_default]//-/_} == "__${_flag#-D}="* ]]; then unset '_flags[_default]'; fi
        done
    done
    _run meson setup "${mesonBuildDir:=build}" "${_flags[@]}" "${_given[@]}"
    cd "$mesonBuildDir"
}

_mesonCheck() {
    local _flags=()
    concatTo _flags mesonCheckFlags
    _run meson test --print-errorlogs "${_flags[@]}"
}

_mesonInstall() {
    local _flags=()
    concatTo _flags mesonInstallFlags
    _run meson install --no-rebuild "${_flags[@]}"
}
