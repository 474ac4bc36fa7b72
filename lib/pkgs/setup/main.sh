# The entry point of the standard build script, which `mkDerivation` runs. stdenv.nix puts this file
# after the others in this directory, which define the functions that it calls.
set -eo pipefail
shopt -s inherit_errexit nullglob

# `__imagePath` is set in a build that has `buildImage`.
export PATH=${__imagePath:-/usr/sbin:/usr/bin} LC_ALL=C.UTF-8 TZ=UTC SOURCE_DATE_EPOCH=315532800

if [ -n "${NIX_ATTRS_SH_FILE-}" ]; then
    source "$NIX_ATTRS_SH_FILE"
    __structuredAttrs=1
    _outputs=("${__outputNames[@]}")
    for _name in "${_outputs[@]}"; do export "$_name=${outputs[$_name]}"; done
    for _name in "${!env[@]}"; do export "$_name=${env[$_name]}"; done
else
    _outputs=(${outputs:-out})
fi
_assignOutputs

_finish() {
    if [ "$1" = 0 ]; then
        set +u
        runHook _afterBuild
        _recordInputs
    else
        _reportFailure
    fi
}
trap '_finish $?' EXIT

_wrapCompilers
_useInputs
for _name in "${_setupHooks[@]}"; do source "$_name"; done
if [ -n "${__projectSetup-}" ]; then source "$__projectSetup"; fi
if [ -n "${__variantSetup-}" ]; then source "$__variantSetup"; fi

if [ -n "${buildCommandPath-}" ]; then
    source "$buildCommandPath"
elif [ -n "${buildCommand-}" ]; then
    eval "$buildCommand"
else
    genericBuild
fi
