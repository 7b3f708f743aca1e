# Sourced by the other scripts. Installs only what is missing, and prints only to stderr.
#
#   source "$(dirname "$0")/setup.sh"
#   ensure_installed [--extra NAME] [DEBIAN_PACKAGE...]    NAME is an optional-dependency group of pyproject.toml
#
# Afterwards $ROOT is the checkout, and $VENV a virtualenv that has it installed editable.

ROOT=$(realpath "${BASH_SOURCE[0]}")
ROOT=${ROOT%/scripts/setup.sh}
VENV=$ROOT/.venv
MIN_NODE_VERSION=26

print_message() { printf 'turnback: %s\n' "$*" >&2; }
exit_with_error() { print_message "$@"; exit 1; }

ensure_installed() {
    local extra=
    if [[ ${1-} == --extra ]]; then extra=$2; shift 2; fi
    # The usual case starts no process: scripts/turnback comes through here on every call.
    if (($# == 0)) && is_installed "$extra" && { ! needs_fuse "$extra" || hash fusermount3 2>/dev/null; }; then return; fi

    [[ $OSTYPE == linux* ]] || exit_with_error "Linux is required, since recording uses FUSE or seccomp. Use WSL 2 or a Linux VM."
    (
        set -e
        flock 9
        is_installed "$extra" || install_project "$extra"
        if needs_fuse "$extra"; then set -- fuse3 "$@"; fi
        (($# == 0)) || install_packages "$@"
    ) 9<"$ROOT/scripts" </dev/null >&2
}

# Without the device, as in a container, recording needs no system package and no compiler. The tests import pyfuse3.
needs_fuse() { [[ -e /dev/fuse || $1 == test ]]; }

# The marker file holds the checkout's path and its pyproject.toml, so that a move or an edit installs again.
is_installed() {
    local marker=$VENV/installed-$1 recorded declared
    [[ -x $VENV/bin/python && -f $marker ]] || return 1
    if [[ -f $VENV/without-fuse ]] && needs_fuse "$1"; then return 1; fi
    IFS= read -rd '' recorded <"$marker" || true
    IFS= read -rd '' declared <"$ROOT/pyproject.toml" || true
    [[ $recorded == "$ROOT$declared" ]]
}

install_packages() {
    if ! hash apt-get 2>/dev/null; then
        [[ $1 != fuse3 ]] || hash fusermount3 2>/dev/null ||
            exit_with_error "apt-get is not available; install these packages or their equivalents first: $*"
        return
    fi
    local package missing=() as_root=()
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    if ((EUID)); then
        hash sudo 2>/dev/null || exit_with_error "system packages are missing; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    print_message "installing system packages with ${as_root:+sudo }apt-get: ${missing[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    "${apt[@]}" update 9<&- || print_message "apt-get update failed; using the existing package lists"
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" 9<&- >/dev/null ||
        exit_with_error "could not install ${missing[*]}; install them yourself, then try again"
}

install_project() {
    [[ -w $VENV || (! -e $VENV && -w $ROOT) ]] ||
        exit_with_error "cannot write $VENV; run this once as the checkout's owner"
    local version
    read -r version <"$ROOT/.python-version"
    if ! is_python_supported "$VENV/bin/python" "$version" || ! "$VENV/bin/python" -Im pip --version &>/dev/null; then
        create_virtualenv "$version"
    fi
    local pip=("$VENV/bin/python" -Im pip install -q --disable-pip-version-check)
    if needs_fuse "$1"; then
        # pyfuse3 is compiled against libfuse3.
        install_packages libfuse3-dev pkg-config gcc libc6-dev
        print_message "installing Python packages into $VENV"
        (cd "$ROOT" && "${pip[@]}" -e ".${1:+[$1]}") ||
            exit_with_error "pip failed; it needs the package index, a C compiler, pkg-config and the headers of libfuse3 and Python"
        rm -f "$VENV/without-fuse"
    else
        print_message "installing Python packages into $VENV, without FUSE support because there is no /dev/fuse"
        list_requirements "$1" | grep -v ^pyfuse3 >"$VENV/without-fuse"
        { "${pip[@]}" --no-warn-conflicts -r "$VENV/without-fuse" && "${pip[@]}" --no-deps -e "$ROOT"; } ||
            exit_with_error "pip failed; it needs the package index"
    fi
    # For other users, who cannot write the caches and would compile on every call.
    "$VENV/bin/python" -Im compileall -qq "$ROOT"/turnback "$ROOT"/turnback/{store,overlayfs,restore}/ || true
    { printf %s "$ROOT"; cat "$ROOT/pyproject.toml"; } | tee "$VENV/installed-" >"$VENV/installed-$1"
}

list_requirements() {
    "$VENV/bin/python" -Ic 'import sys, tomllib
project = tomllib.load(sys.stdin.buffer)["project"]
print(*project["dependencies"], *project["optional-dependencies"].get(sys.argv[1], ()), sep="\n")' "$1" <"$ROOT/pyproject.toml"
}

is_python_supported() {
    "$1" -Ic "import sys; sys.exit(sys.version_info < (${2/./, }))" 2>/dev/null
}

create_virtualenv() {
    local version=$1 python
    for python in python3 "python$version"; do
        is_python_supported "$python" "$version" || continue
        # Debian packages the venv module and the headers apart from the interpreter.
        [[ $(realpath "$(type -P "$python")") != /usr/bin/* ]] || install_packages "$python-venv" "$python-dev"
        "$python" -Im venv --clear "$VENV"
        return
    done
    exit_with_error "Python $version or newer is required, but python3 is $(python3 -V 2>/dev/null || echo missing)." \
        "Install it with \`uv python install $version\` or \`pyenv install $version\`, so that python$version is on PATH," \
        "then try again"
}

require_node() {
    local version
    version=$(node --version 2>/dev/null) || version=missing
    [[ $version =~ ^v([0-9]+) ]] && ((BASH_REMATCH[1] >= MIN_NODE_VERSION)) && hash npm 2>/dev/null ||
        exit_with_error "Node.js $MIN_NODE_VERSION or newer is required, with npm, but node is $version." \
            "Install it from nodejs.org or with \`nvm install $MIN_NODE_VERSION\`, then try again"
}

# Prints the name of the package with the test suite of the distribution's Python. Other builds often omit the suite.
get_testsuite_package() {
    /usr/bin/python3 -Ic 'import sys; print("libpython%d.%d-testsuite" % sys.version_info[:2])'
}
