# The part of the standard build script that builds, tests and installs with make or Ninja. It serves
# handwritten Makefiles and generated ones alike. phases.sh calls these functions.

_hasMakefile() {
    [ -n "${makefile-}" ] || [ -e Makefile ] || [ -e makefile ] || [ -e GNUmakefile ]
}

_make() {
    local _common=(${makefile:+-f "$makefile"} PREFIX="$_prefix")
    # Some projects compile `prefix` into their programs. A project that was configured already knows it.
    if [ -z "${_system-}${configurePhase-}" ]; then _common+=(prefix="$_prefix"); fi
    concatTo _common makeFlags makeFlagsArray
    _need make make "the Makefile"
    _run make "${_common[@]}" "$@"
}

_makeBuild() {
    local _flags=()
    concatTo _flags buildFlags buildFlagsArray
    if [ -z "${_system-}" ] && ! _has pkg-config && grep -qs pkg-config "${makefile-}" {GNUm,M,m}akefile; then
        _advise "the Makefile uses pkg-config: add pkgs.pkgconf to nativeBuildInputs"
    fi
    _make -j"$(_jobs enableParallelBuilding)" "${_flags[@]}"
}

_makeCheck() {
    local _flags=()
    concatTo _flags checkFlags checkFlagsArray checkTarget
    if [ -z "${checkTarget-}" ]; then
        case $(_make -n check 2>&1) in
            *"No rule to make target 'check'"*) _flags+=(test) ;;
            *) _flags+=(check) ;;
        esac
    fi
    _make "${_flags[@]}"
}

_makeInstall() {
    local _flags=() _targets=()
    concatTo _flags makeFlags makeFlagsArray
    if [[ " ${_flags[*]}" == *" prefix="* ]]; then _flags=(); else _flags=(prefix="$_prefix"); fi
    concatTo _flags installFlags installFlagsArray
    concatTo _targets installTargets
    _advise "if the Makefile installs outside \$out, set its variable for that in installFlags, or give an installPhase"
    _make "${_flags[@]}" "${_targets[@]:-install}"
    unset '_advice[-1]'
}

_ninja() {
    local _common=(-j"$(_jobs enableParallelBuilding)")
    concatTo _common ninjaFlags ninjaFlagsArray
    _run ninja "${_common[@]}" "$@"
}

_ninjaBuild() {
    _ninja
}

_ninjaCheck() {
    if [ -n "${checkTarget-}" ]; then
        _ninja "$checkTarget"
    elif [ -d meson-info ]; then
        _mesonCheck
    elif ninja -t query check &>/dev/null; then
        _ninja check
    else
        _ninja test
    fi
}

_ninjaInstall() {
    local _targets=()
    concatTo _targets installTargets
    if [ -d meson-info ]; then _mesonInstall; else _ninja "${_targets[@]:-install}"; fi
}
