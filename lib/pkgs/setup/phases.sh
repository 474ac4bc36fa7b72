# The configure, build, check and install phases of the standard build script, and the loop that runs all
# phases. `genericBuild`, at the end, is the entry point.
#
# The configure phase detects the project's build system, such as `cmake`, and calls its function, such as
# _cmakeConfigure. The later phases look at the files that this leaves in the current directory. For a
# Makefile they call _makeBuild, _makeCheck and _makeInstall, and likewise for Ninja and Cargo.

# Fails if the program $1 is missing. $2 is the package that has the program, and $3 is what needs it.
_need() {
    _has "$1" || _fail "$3 needs $1, which this build lacks" "add pkgs.$2 to nativeBuildInputs"
}

# Succeeds if the standard phases should run the build tool $1. They should not if the package has its
# own buildPhase, or runs the tool in one of its own scripts, unless it sets the tool's flags, named $2.
_shouldRunTool() {
    local _runs="(^|[[:space:];&|(])$1[[:space:]]" _scripts
    _scripts="${preConfigure-} ${postConfigure-} ${preBuild-} ${installPhase-}"
    _has "$1" || return
    if declare -p "$2" &>/dev/null || [[ -z ${buildPhase-} && ! $_scripts =~ $_runs ]]; then return 0; fi
    _advise "the package has scripts of its own, so $1 was not run for it; if it should be, set $2 = [ ]"
    return 1
}

# Sets `_system` to the project's build system, or to the empty string if there is nothing to configure.
_chooseSystem() {
    if [ -n "${_projectSystem-}" ]; then
        _system=
    elif [ -n "${configureScript-}" ]; then
        _system=script
    elif [[ -e meson.build && -z ${dontUseMesonConfigure-} ]] && _shouldRunTool meson mesonFlags; then
        _system=meson
    elif [[ (-e CMakeLists.txt || -n ${cmakeDir-}) && -z ${dontUseCmakeConfigure-} ]] &&
        _shouldRunTool cmake cmakeFlags; then
        _system=cmake
    elif [ -x configure ]; then
        _system=script
    elif [ -e "${cargoRoot:-.}/Cargo.toml" ] && ! _makeWrapsCargo && _shouldRunTool cargo cargoBuildFlags; then
        _system=cargo
    elif _hasMakefile; then
        _system=
    elif [[ -f configure && -z ${buildPhase-}${installPhase-} ]]; then
        # A zip archive may not have kept the executable bit.
        chmod +x configure
        _system=script
    elif [[ -e configure.ac || -e configure.in ]] && _shouldRunTool autoreconf autoreconfFlags; then
        _system=autoreconf
    else
        _system=
        _noteMissingTools
    fi
}

# Reports a project whose build tool is not installed. If the package has scripts of its own, it may not
# need that tool, so the report is then only a hint in case the build fails.
_noteMissingTools() {
    local _files=() _tools=() _pair
    for _pair in meson.build:meson CMakeLists.txt:cmake Cargo.toml:cargo configure.{ac,in}:autoconf; do
        if [ -e "${_pair%:*}" ] && ! _has "${_pair#*:}"; then
            _files+=("${_pair%:*}")
            case $_pair in *:autoconf) _tools+=("$(_missingAutotools)") ;; *) _tools+=("pkgs.${_pair#*:}") ;; esac
        fi
    done
    if [ "${#_files[@]}" = 0 ]; then return; fi
    local _fix
    printf -v _fix '%s, or ' "${_tools[@]}"
    _fix="add ${_fix%, or } to nativeBuildInputs"
    if [ -z "${buildPhase-}${installPhase-}${dontBuild-}${dontInstall-}${preBuild-}${postConfigure-}${preInstall-}" ]; then
        _fail "the project has ${_files[*]}, and this build lacks the tool for that" "$_fix"
    fi
    _advise "the project has ${_files[*]}; to have that built, $_fix"
}

configurePhase() {
    runHook preConfigure
    _chooseSystem
    if [ -n "$_system" ]; then
        # Hints about configuring expire once that succeeds. A function adds a lasting hint to `_lastingAdvice`.
        local _lastingAdvice=("${_advice[@]}")
        if ! _has pkg-config &&
            grep -qsE 'PKG_CONFIG|PKG_CHECK|PkgConfig|dependency *\(' configure{,.ac} CMakeLists.txt meson.build; then
            _advise "the project may look for libraries with pkg-config: add pkgs.pkgconf to nativeBuildInputs"
        fi
        "_${_system}Configure"
        _advice=("${_lastingAdvice[@]}")
    fi
    runHook postConfigure
}

# Runs the step $1, which is Build, Check or Install, with the tool that the current directory is set up for.
_step() {
    # The scripts in ../projects/ set `_projectSystem`, and define its steps.
    if [ -n "${_projectSystem-}" ]; then
        "_$_projectSystem$1"
    elif [ "${_system-}" = cargo ]; then
        "_cargo$1"
    elif _hasMakefile; then
        "_make$1"
    elif [ -e build.ninja ] && _has ninja; then
        "_ninja$1"
    elif [ "$1" = Install ]; then
        _fail "there is no Makefile to install with" "${_advice[@]}" "give an installPhase that fills \$out"
    fi
}

buildPhase() {
    runHook preBuild
    _step Build
    runHook postBuild
}

checkPhase() {
    runHook preCheck
    CTEST_OUTPUT_ON_FAILURE=1 _step Check
    runHook postCheck
}

installPhase() {
    runHook preInstall
    mkdir -p "$_prefix"
    _step Install
    runHook postInstall
}

installCheckPhase() {
    runHook preInstallCheck
    local _flags=()
    concatTo _flags installCheckFlags
    if _hasMakefile; then _make "${_flags[@]}" "${installCheckTarget:-installcheck}"; fi
    runHook postInstallCheck
}

# Runs a phase, unless an attribute turns it off.
runPhase() {
    case $1 in
        unpackPhase | patchPhase | configurePhase | buildPhase | installPhase | fixupPhase)
            local _switch=${1%Phase}
            _switch=dont${_switch^}
            if [ -n "${!_switch-}" ]; then return; fi
            ;;
        checkPhase) if [ -z "${doCheck-}" ]; then return; fi ;;
        installCheckPhase) if [ -z "${doInstallCheck-}" ]; then return; fi ;;
        *) [ -n "${!1-}" ] || declare -F "$1" >/dev/null || _fail "there is no phase '$1'" ;;
    esac
    # The state is saved before each phase, because a build that is killed cannot save it afterwards. In the
    # top directory it is not saved, because the file would be mistaken for a source file.
    if [ "$PWD" != "$NIX_BUILD_TOP" ]; then dumpVars; fi
    echo "Running phase: $1"
    runHook "$1"
    if [[ $1 == unpackPhase && -n ${unpackPhase-} && $PWD == "$NIX_BUILD_TOP" && -d ${sourceRoot-} ]]; then
        cd "$sourceRoot"
    fi
}

genericBuild() {
    local _phases=() _phase
    concatTo _phases phases
    if [ "${#_phases[@]}" = 0 ]; then
        concatTo _phases prePhases
        _phases+=(unpackPhase patchPhase ${__autoreconf:+autoreconfPhase})
        for _phase in Configure Build Check Install Fixup InstallCheck; do
            concatTo _phases "pre${_phase}Phases"
            _phases+=("${_phase,}Phase")
        done
        concatTo _phases postPhases
    fi
    for _phase in "${_phases[@]}"; do runPhase "$_phase"; done
}
