# The part of the standard build script that builds Rust projects with Cargo. A build has no network, so
# the crates come from `cargo vendor`, which ../projects/cargo.sh or the user has run. phases.sh calls these functions.

# Succeeds if the project has a Makefile that installs it. make is then expected to run Cargo itself.
_makeWrapsCargo() {
    _hasMakefile && { [ -n "${installPhase-}" ] || grep -qs '^install *:' "${makefile-}" {GNUm,M,m}akefile; }
}

_cargoConfigure() {
    cd "${cargoRoot:-.}"
    export CARGO_HOME=${CARGO_HOME:-$NIX_BUILD_TOP/.cargo}
    local _vendor=${cargoDeps:-${cargoVendorDir:-vendor}}
    if grep -qs 'replace-with' .cargo/config{,.toml}; then
        return
    elif [ -d "$_vendor" ]; then
        mkdir -p "$CARGO_HOME"
        printf '[source.crates-io]\nreplace-with = "vendored"\n[source.vendored]\ndirectory = "%s"\n' \
            "$(realpath "$_vendor")" >>"$CARGO_HOME/config.toml"
    else
        _lastingAdvice+=("a build has no network, and there is no folder '$_vendor': use pkgs.rustPlatform.buildRustPackage, or run \`cargo vendor\` and see that Git does not ignore it")
    fi
}

# Runs the Cargo subcommand $1, with the flags that building and testing share.
_cargo() {
    local _features=() _feature
    local _common=(--offline -j "$(_jobs enableParallelBuilding)" --profile "${cargoBuildType:-release}")
    if [ "${cargoBuildType-}" = debug ]; then _common[-1]=dev; fi
    if [ -n "${buildNoDefaultFeatures-}" ]; then _common+=(--no-default-features); fi
    concatTo _features buildFeatures
    for _feature in "${_features[@]}"; do _common+=(--features "$_feature"); done
    _run cargo ${_cargoSources:+--config "$_cargoSources"} "$1" "${_common[@]}" "${@:2}"
}

_cargoBuild() {
    local _flags=() _file
    concatTo _flags cargoBuildFlags
    _cargo build "${_flags[@]}"
    # The tests may rebuild the programs and libraries with other features, so they are copied away now.
    _cargoProducts=$(mktemp -d)
    for _file in "${CARGO_TARGET_DIR:-target}"/{,*/}"${cargoBuildType:-release}"/*; do
        case $_file in
            *.so | *.a) install -Dt "$_cargoProducts/lib" "$_file" ;;
            *) if [[ -f $_file && -x $_file ]]; then install -Dt "$_cargoProducts/bin" "$_file"; fi ;;
        esac
    done
}

_cargoCheck() {
    local _flags=()
    concatTo _flags cargoTestFlags
    _flags+=(--)
    concatTo _flags checkFlags
    _cargo test "${_flags[@]}"
}

_cargoInstall() {
    local _products=(${_cargoProducts:+"$_cargoProducts"/*})
    if [ "${#_products[@]}" = 0 ]; then
        # A library may be built only to run its tests.
        if [ -n "${doCheck-}" ]; then return; fi
        _fail "Cargo built no program, and no library that C can link" "choose a package in cargoBuildFlags, or give an installPhase"
    fi
    cp -R "${_products[@]}" "$_prefix"
}
