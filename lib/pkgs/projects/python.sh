# The stages of a Python project's build; see default.nix and common.sh. ../python-environment.sh has the functions
# that create a virtual environment.

_projectSystem=python
export PYTHONDONTWRITEBYTECODE=1

_download() {
    local _unmet
    _needInImage python3
    _unmet=$(python3 "$__downloadScript" unmet-version)
    if [ -n "$_unmet" ]; then
        _refuseToolchain "pyproject.toml asks for Python ${_unmet#* }" "$(python3 --version)" "python:${_unmet%% *}"
    fi
    mkdir -p "$out/files"
    python3 "$__downloadScript" download
}

# Prints the directory in which the virtual environment $1 has its packages.
_sitePackages() {
    local _found=("$1"/lib/python3*/site-packages)
    echo "${_found[0]}"
}

_createProjectEnvironment() {
    _createEnvironment "$(realpath "$(type -P python3)")"
    mkdir -p "$("$out/bin/python3" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
}

# Runs a command that has the tools for building Python packages, such as Hatchling.
_withBuildTools() {
    if [ -z "$__buildTools" ]; then
        "$@"
    else
        PATH=$PATH:$__buildTools/bin PYTHONPATH=$(_sitePackages "$__buildTools") "$@"
    fi
}

_installBuildTools() {
    cd "$HOME"
    eval "$linkFiles"
    _createProjectEnvironment
    _installIntoEnvironment files/*
}

_installDependencies() {
    cd "$HOME"
    # pip builds a checkout of a Git repository in place, so that has to be writable.
    if [ -n "$linkFiles" ]; then eval "$linkFiles"; else cp -R "$__downloads/files" files && chmod -R u+w files; fi
    _createProjectEnvironment
    _advise "if a package needs a tool or a library to be built, name that in nativeBuildInputs or buildInputs"
    local _packages=() _package
    for _package in files/*; do
        if [ -f "$_package.subdirectory" ]; then _package+=/$(<"$_package.subdirectory"); fi
        if [[ $_package != *.subdirectory ]]; then _packages+=("./$_package"); fi
    done
    _withBuildTools _installIntoEnvironment "${_packages[@]}"
    cp "$__downloads/local-packages" "$out"
}

_useDependencies() {
    local _program _interpreter
    _createProjectEnvironment
    echo "import site; site.addsitedir('$(_sitePackages "$__dependencies")')" >"$(_sitePackages "$out")/dependencies.pth"
    # A program of a dependency, such as gunicorn, has to run with this environment's Python to find the project.
    for _program in "$__dependencies"/bin/*; do
        if [ -e "$out/bin/${_program##*/}" ]; then continue; fi
        read -r -n 200 _interpreter <"$_program" || true
        if [[ $_interpreter == "#!$__dependencies/"* ]]; then
            sed "1s,$__dependencies,$out," "$_program" >"$out/bin/${_program##*/}"
            chmod +x "$out/bin/${_program##*/}"
        else
            ln -s "$_program" "$out/bin"
        fi
    done
    PATH=$out/bin:$PATH
}

# Tells whether the directory $1 of the workspace is run from its sources, and not built into a wheel.
_isApplication() {
    local _application
    while read -r _application; do
        if [[ -n $_application && $_sourceTop/$_application -ef $1 ]]; then return 0; fi
    done <<<"$__applications"
    return 1
}

# Installs the workspace's own packages. An application is copied to `app` instead, from where its modules can be imported.
_pythonBuild() {
    local _directories _directory _packages=()
    # These tell the build backends that take a version from Git what it is, because the sources have no `.git`.
    local -x SETUPTOOLS_SCM_PRETEND_VERSION=${SETUPTOOLS_SCM_PRETEND_VERSION:-${version:-0.0.0}}
    local -x {PDM_BUILD_SCM_VERSION,UV_DYNAMIC_VERSIONING_BYPASS}="$SETUPTOOLS_SCM_PRETEND_VERSION"
    mapfile -t _directories <"$__dependencies/local-packages"
    for _directory in "${_directories[@]}"; do
        if ! _isApplication "$_directory"; then
            _packages+=("./$_directory")
        else
            if [ ! -e "$out/app" ]; then cp -RT "$_sourceTop" "$out/app"; fi
            realpath "$out/app/$__projectRoot/$_directory" >>"$(_sitePackages "$out")/application.pth"
        fi
    done
    if [ -e "$out/app" ]; then python3 -m compileall -qq --invalidation-mode unchecked-hash "$out/app" || true; fi
    _withBuildTools _installIntoEnvironment "${_packages[@]}"
}

_pythonCheck() {
    local _flags=()
    concatTo _flags checkFlags
    _advise "to install pytest, name the group that has it, such as groups = [ \"dev\" ]"
    _run python3 -m pytest "${_flags[@]}"
}

_pythonInstall() {
    if ! _hasCoverage; then return; fi
    local _site _hook=$out/lib/coverage
    _site=$(_sitePackages "$out")
    mkdir "$_hook"
    cp -R "$__coveragePy/usr/lib/python3/dist-packages/coverage" "$_hook"
    chmod -R u+w "$_hook"
    cp "$__coverageHook" "$_hook/_store_coverage.py"
    python3 -m compileall -qq --invalidation-mode unchecked-hash "$_hook"
    PYTHONPATH=$_hook python3 "$__instrumentScript" "$_sourceTop" "$_hook/files.json" "$_tools/notes/python.lcov" "$_site" "$out/app"
    # Python runs a line of a `.pth` file that starts with "import" whenever it starts.
    echo "import sys; sys.path.insert(0, '$_hook'); import _store_coverage; sys.path.remove('$_hook')" >"$_site/zz-coverage.pth"
}
