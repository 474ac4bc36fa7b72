# The stages of an npm project's build; see default.nix and common.sh. The output of each earlier stage is the
# project's skeleton with its directories `node_modules`. npm.js does the work that needs to read JSON.

_projectSystem=npm
export npm_config_{audit,fund,update_notifier}=false

_helper() {
    node "$__npmHelper" "$@"
}

_download() {
    local _unmet
    _needInImage npm
    _unmet=$(_helper unmet-engine "$(type -P npm)")
    if [ -n "$_unmet" ]; then
        local _major=${_unmet#"${_unmet%%[0-9]*}"}
        _refuseToolchain "package.json asks for Node.js $_unmet" "Node.js $(node --version)" "node:${_major%%[!0-9]*}"
    fi
    _helper replace-git-dependencies "$HOME/git"
    # To resolve a dependency that the lock file lacks, npm might clone a repository and run its scripts. The offline
    # run makes sure that there is none.
    local _install=(npm ci --ignore-scripts --include={dev,optional,peer} --git=false)
    "${_install[@]}" --dry-run --offline >/dev/null ||
        _fail "the lock file does not have all that package.json asks for" "run \`npm install\`"
    "${_install[@]}"
    # npm's own record of the installed packages has the URLs of the user's registry.
    rm -f node_modules/.package-lock.json
    # This puts back the manifests that were changed for the Git dependencies.
    _addDirectory "$__skeleton" .
    mv "$_sourceTop" "$out"
}

# Makes node-gyp use the headers that came with Node.js, which it would otherwise download.
_useHeaders() {
    local _node
    _node=$(realpath "$(type -P node)")
    export npm_config_nodedir=${_node%/bin/*} npm_config_offline=true
}

_runInstallScripts() {
    _addDirectory "$__modules" .
    _useHeaders
    _advise "an install script runs without a network; if it needs a tool or a library, name that in nativeBuildInputs or buildInputs"
    npm rebuild --foreground-scripts
    # These files of node-gyp mention the toolchain, and are not needed once the extension is linked.
    find "$_sourceTop" -type d \( -name node_gyp_bins -o -path '*/build/Release/obj.target' -o -path '*/build/Release/.deps' \) \
        -prune -exec rm -rf {} +
    rm -f node_modules/.package-lock.json
    mv "$_sourceTop" "$out"
}

_pruneModules() {
    _addDirectory "$__modules" .
    _helper prune
    mv "$_sourceTop" "$out"
}

# Succeeds if the project's package.json has the script $1.
_hasScript() {
    [[ " $_scripts " == *" $1 "* ]]
}

_useDependencies() {
    local _lock _commands
    for _lock in package-lock.json npm-shrinkwrap.json; do
        if [ -e "$__modules/$__projectRoot/$_lock" ] && ! cmp -s "$_lock" "$__modules/$__projectRoot/$_lock"; then
            _fail "a patch has changed $_lock, but the dependencies come from the original" "change the file itself"
        fi
    done
    cp "$__modules/$__projectRoot/.npmrc" .
    _useHeaders
    # This sets `_scripts` and `npmCopyModules`, and runs the project's own install scripts.
    _commands=$(_helper use-modules "$__modules/$__projectRoot" "${npmCopyModules-}")
    eval "$_commands"
}

_hasWorkspaces() {
    grep -q '"workspaces"' "$__modules/$__projectRoot/package.json"
}

# Runs the script $1 of the project. If the project has no such script, runs that of each workspace.
_runScript() {
    if _hasScript "$1"; then
        _run npm run "$@"
    elif _hasWorkspaces; then
        _run npm run --workspaces --if-present "$@"
    fi
}

_npmBuild() {
    local _flags=()
    concatTo _flags npmBuildFlags
    if [ -n "${npmBuildScript-}" ] && ! _hasScript "$npmBuildScript" && ! _hasWorkspaces; then
        _fail "package.json has no script '$npmBuildScript'"
    fi
    if [ -z "${dontNpmBuild-}" ]; then _runScript "${npmBuildScript:-build}" -- "${_flags[@]}"; fi
}

_npmCheck() {
    _runScript test
}

_npmInstall() {
    cp -RT "$_sourceTop" "$_prefix/app"
    (
        cd "$_prefix/app/$__projectRoot"
        local _modules=$__runtimeModules/$__projectRoot _hook=
        if [ -n "${npmCopyModules-}" ]; then
            _modules=
            if [ -z "${dontNpmPrune-}" ]; then _helper prune; fi
        fi
        if _hasCoverage; then
            _hook=$_prefix/lib/coverage/hook.js
            install -Dm644 "$__coverageHook" "$_hook"
            _helper list-measured "$_prefix/app" "$_sourceTop" "${_hook%/*}/files.json" "$_tools/notes/javascript.lcov"
        fi
        _helper install "$_prefix" "$_modules" "$_hook"
    )
}
