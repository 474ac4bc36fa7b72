# Functions that make a build's output a virtual environment of Python.

# Creates the environment for the interpreter $1.
_createEnvironment() {
    mkdir -p "$out/bin"
    printf 'home = %s\ninclude-system-site-packages = true\n' "${1%/*}" >"$out/pyvenv.cfg"
    if [ -n "${__imagePath-}" ]; then
        # A container image may have no bash.
        ln -s "$1" "$out/bin/python3"
    else
        # Python finds its environment by the name that it is called by, which a link to this would change.
        printf '#!/bin/bash\nexec -a %s %s "$@"\n' "$out/bin/python3" "$1" >"$out/bin/python3"
        chmod +x "$out/bin/python3"
    fi
    ln -s python3 "$out/bin/python"
}

# Installs the wheels, source archives and directories that are the arguments, without their dependencies.
_installIntoEnvironment() {
    if [ "$#" = 0 ]; then return; fi
    "$out/bin/python3" -B -m pip install --no-index --no-deps --no-build-isolation --no-compile \
        --ignore-installed --no-cache-dir --no-warn-script-location --disable-pip-version-check "$@"
    # Some packages hold files that are not meant to compile.
    "$out/bin/python3" -m compileall -qq -j0 --invalidation-mode unchecked-hash "$out/lib" || true
}
