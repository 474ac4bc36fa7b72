# The builder of mkDerivation. An attribute named like a phase or a hook replaces it.
set -eo pipefail
shopt -s inherit_errexit nullglob

export PATH=/usr/sbin:/usr/bin LC_ALL=C.UTF-8 TZ=UTC SOURCE_DATE_EPOCH=315532800

# Runs the attribute of this name, or else the function, if there is either.
runHook() {
    if [ -n "${!1-}" ]; then
        eval "${!1}"
    elif declare -F "$1" >/dev/null; then
        "$1"
    fi
}

# Puts a folder first on a search path, if it exists.
search() {
    if [ -d "$2" ]; then
        export "$1=$2${!1:+:${!1}}"
    fi
}

# Debian's packages are in /usr, where everything looks. Other inputs have to be pointed out.
declare -A seen
use() {
    if [ -n "${seen[$1]-}" ] || [ -e "$1/nix-support/debian-packages" ]; then
        return
    fi
    seen[$1]=1
    if [ -e "$1/nix-support/runtime-inputs" ]; then
        local input
        for input in $(<"$1/nix-support/runtime-inputs"); do use "$input"; done
    fi
    search PATH "$1/bin"
    search CPATH "$1/include"
    search LIBRARY_PATH "$1/lib"
    search LD_RUN_PATH "$1/lib"
    search PKG_CONFIG_PATH "$1/lib/pkgconfig"
    search PKG_CONFIG_PATH "$1/share/pkgconfig"
}

unpackPhase() {
    runHook preUnpack
    if [ -d "${src-}" ]; then
        cp -R "$src" source
    elif [ -n "${src-}" ]; then
        mkdir source
        case "$src" in
            *.tar | *.tar.* | *.tgz | *.tbz2 | *.txz)
                tar -xf "$src" -C source --no-same-owner
                local top=(source/*)
                if [ "${#top[@]}" = 1 ] && [ -d "${top[0]}" ]; then : "${sourceRoot:=${top[0]}}"; fi
                ;;
            *)
                # Without the hash that the store put before its name.
                local file=${src##*/}
                if [ "$src" = "$NIX_STORE/$file" ]; then file=${file#*-}; fi
                cp "$src" "source/$file"
                ;;
        esac
    fi
    if [ -d source ]; then
        chmod -R u+w source
        cd "${sourceRoot:-source}"
    fi
    runHook postUnpack
}

patchPhase() {
    runHook prePatch
    local file
    for file in ${patches-}; do patch ${patchFlags:--p1} <"$file"; done
    runHook postPatch
}

configurePhase() {
    runHook preConfigure
    if [ -x ./configure ]; then ./configure --prefix="$out" ${configureFlags-}; fi
    runHook postConfigure
}

hasMakefile() {
    [ -e Makefile ] || [ -e makefile ] || [ -e GNUmakefile ]
}

buildPhase() {
    runHook preBuild
    if hasMakefile; then make -j"$NIX_BUILD_CORES" PREFIX="$out" ${makeFlags-} ${buildFlags-}; fi
    runHook postBuild
}

checkPhase() {
    runHook preCheck
    if hasMakefile; then make PREFIX="$out" ${makeFlags-} "${checkTarget:-check}"; fi
    runHook postCheck
}

installPhase() {
    runHook preInstall
    if ! hasMakefile; then
        echo "there is no Makefile to install with: give an installPhase that fills \$out" >&2
        return 1
    fi
    mkdir -p "$out"
    make PREFIX="$out" prefix="$out" ${makeFlags-} ${installFlags-} "${installTargets:-install}"
    runHook postInstall
}

# So that a build which uses the result finds its inputs too.
recordInputs() {
    local output
    for output in ${outputs:-out}; do
        if [ -n "$__runtimeInputs" ] && [ -d "${!output}" ] && [ ! -L "${!output}" ]; then
            chmod u+w "${!output}"
            mkdir -p "${!output}/nix-support"
            printf '%s\n' $__runtimeInputs >"${!output}/nix-support/runtime-inputs"
        fi
    done
}
trap recordInputs EXIT

for input in $buildInputs $nativeBuildInputs; do use "$input"; done

if [ -n "${buildCommandPath-}" ]; then
    source "$buildCommandPath"
elif [ -n "${buildCommand-}" ]; then
    eval "$buildCommand"
else
    [ -n "${dontUnpack-}" ] || runHook unpackPhase
    [ -n "${dontPatch-}" ] || runHook patchPhase
    [ -n "${dontConfigure-}" ] || runHook configurePhase
    [ -n "${dontBuild-}" ] || runHook buildPhase
    [ -z "${doCheck-}" ] || runHook checkPhase
    [ -n "${dontInstall-}" ] || runHook installPhase
fi
