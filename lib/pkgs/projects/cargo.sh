# The stages of a Cargo project's build; see default.nix and common.sh. The steps of the last stage are in
# ../setup/cargo.sh.

_projectSystem=cargo
export CARGO_HOME=$HOME/.cargo

# In an image, `cargo` may be rustup, which would try to download the toolchain that the project names.
if _has rustup; then
    RUSTUP_TOOLCHAIN=$(rustup default)
    export RUSTUP_TOOLCHAIN=${RUSTUP_TOOLCHAIN%% *}
fi

_checkRust() {
    local _version _minimum _image=rust:${rustChannel%%-*}
    _needInImage cargo
    read -r _ _version _ < <(rustc --version)
    case ${rustChannel%%-*}/$_version in
        /* | nightly/*-nightly | beta/*-beta* | stable/*[0-9]) ;;
        nightly/* | beta/*) _refuseToolchain "rust-toolchain.toml asks for $rustChannel" "Rust $_version" rustlang/rust:nightly ;;
        *) [[ $_version. == "${rustChannel%%-*}".* ]] ||
            _refuseToolchain "rust-toolchain.toml asks for Rust $rustChannel" "Rust $_version" "$_image" ;;
    esac
    for _minimum in $rustVersions; do
        _isAtLeast "${_version%%-*}" "$_minimum" ||
            _refuseToolchain "Cargo.toml asks for Rust $_minimum or later" "Rust $_version" "rust:$_minimum"
    done
}

# Creates `vendor`, and `sources.toml` with the settings that make Cargo use that directory.
_download() {
    _checkRust
    mkdir -p "$out/vendor"
    touch "$out/sources.toml"
    if [ -z "${__downloadsFor-}" ]; then return; fi
    # Only the program `git` follows the settings that lead to local repositories and to credentials.
    if _has git; then export CARGO_NET_GIT_FETCH_WITH_CLI=true; fi
    # A wrapper that the project's settings name, such as sccache, is not in this sandbox.
    RUSTC_WRAPPER= cargo vendor --locked --respect-source-config --versioned-dirs "$HOME/vendor" >"$out/sources.toml"
    _listRegistries >>"$out/sources.toml"
    cp -RT "$HOME/vendor" "$out/vendor"
}

# Prints the names and URLs of those of the user's registries that the project uses. A manifest refers to a registry
# only by its name, so even an offline build needs these.
_listRegistries() {
    local _key _url _variable _lock
    _lock=$(dirname "$(cargo locate-project --workspace --message-format plain)")/Cargo.lock
    {
        for _variable in "${!CARGO_REGISTRIES_@}"; do
            _key=${_variable#CARGO_REGISTRIES_} _key=${_key%_INDEX} _key=${_key//_/-}
            if [[ $_variable == *_INDEX ]]; then echo "registries.${_key,,}.index = \"${!_variable}\""; fi
        done
        RUSTC_BOOTSTRAP=1 cargo -Zunstable-options config get registries 2>/dev/null || true
    } | sort -suk1,1 | while read -r _key _ _url; do
        if [[ $_key == registries.*.index ]] && grep -qF -- "${_url:1:-1}" "$_lock"; then
            printf '[%s]\nindex = %s\n' "${_key%.index}" "$_url"
        fi
    done
}

_useDownloads() {
    # Through this link, the paths in panic messages do not make a program depend on the sources of its crates.
    ln -s "$__downloads/vendor" "$HOME/vendor"
    mkdir -p "$CARGO_HOME"
    cp "$__downloads/sources.toml" "$CARGO_HOME/config.toml"
    # As an argument of Cargo, these settings also override a mirror that the project's own settings name.
    _cargoSources=$__downloads/sources.toml
    export CARGO_TARGET_DIR=$PWD/target RUSTC_WRAPPER=
    # The project's settings may name a program that runs its tests, such as `store run --vm`, which a build lacks.
    export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER=${CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER:-env}
}

# Builds the skeleton, and keeps Cargo's build directory without what was compiled from the placeholders.
_compileDependencies() {
    local _flags=() _crate _hash
    _useDownloads
    concatTo _flags cargoBuildFlags
    # This fails if Cargo.lock is out of date.
    cargo --config "$_cargoSources" metadata --locked --offline --format-version 1 >/dev/null
    mkdir target
    # The skeleton may lack a file that the project needs, such as a linker script. The last stage compiles whatever
    # has failed here, and reports any real error.
    _cargo build --keep-going "${_flags[@]}" || true
    if [ -n "${doCheck-}" ]; then
        _flags=()
        concatTo _flags cargoTestFlags
        _cargo test --no-run "${_flags[@]}" || true
    fi
    printf -v _hash '?%.0s' {1..16}
    for _crate in $localCrates; do
        rm -rf target/{,*/}*/{.fingerprint,build}/"$_crate"-$_hash
    done
    rm -rf target/{,*/}*/incremental
    for _crate in target/{,*/}*/deps; do find "${_crate%/deps}" -maxdepth 1 -type f -delete; done
    mv target "$out"
}

# Recreates Cargo's build directory. The large libraries are links into the store. Cargo compares modification times,
# so the copies keep the store's time, which is earlier than that of the sources.
_useDependencies() {
    _useDownloads
    rm -rf target
    mkdir target
    tar -C "$__dependencies" --exclude='*/deps/*.rlib' --exclude='*/deps/*.rmeta' --exclude='*/deps/*.so' -cf - . | tar -C target -xf -
    chmod -R u+w target
    local _directory _libraries
    for _directory in "$__dependencies"/{,*/}*/deps; do
        _libraries=("$_directory"/*.{rlib,rmeta,so})
        if [ "${#_libraries[@]}" != 0 ]; then ln -s "${_libraries[@]}" "target/${_directory#"$__dependencies"/}"; fi
    done
    export RUSTC_WRAPPER=$HOME/rustc-wrapper
    printf '#!%s\n%s\n_unlinkAndCompile "$@"\n' "$BASH" "$(declare -f _unlinkAndCompile)" >"$RUSTC_WRAPPER"
    chmod +x "$RUSTC_WRAPPER"
}

# Runs the rustc command that is the arguments. If Cargo compiles a crate again, the crate's old library may be a link
# into the store, which rustc would refuse to overwrite. So that library is removed first.
_unlinkAndCompile() {
    local word previous= crate= suffix= directory=
    for word; do
        case $previous/$word in
            --crate-name/*) crate=$word ;;
            --out-dir/*) directory=$word ;;
            -C/extra-filename=*) suffix=${word#*=} ;;
        esac
        previous=$word
    done
    if [ -n "$directory" ]; then rm -f "$directory/lib$crate$suffix".{rlib,rmeta,so}; fi
    exec "$@"
}
