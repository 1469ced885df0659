# What the scripts share: installing what is missing, and saying so. Source it; do not run it.
# shellcheck shell=bash

# Where tools go that the system's package manager does not have.
if ((EUID == 0)); then
    tools=${PINLANE_TOOLS:-/var/tmp/pinlane-tools}
else
    tools=${PINLANE_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/pinlane-tools}
fi

say() {
    echo "${0##*/}: $*" >&2
}

die() {
    say "$@"
    exit 1
}

# step TITLE COMMAND...: runs a command under a heading, and says how long it took.
step() {
    local title=$1 began=$SECONDS
    shift
    say "$title"
    "$@"
    say "$title: passed in $((SECONDS - began)) s"
}

# need_debian PACKAGE...
need_debian() {
    if ! command -v dpkg-query >/dev/null; then
        say "this is not Debian; what follows needs your equivalents of: $*"
        return
    fi
    local package missing=() sudo=()
    for package in "$@"; do
        [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "installing ${missing[*]}"
    ((EUID == 0)) || sudo=(sudo)
    { "${sudo[@]}" apt-get update -qq &&
        "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
            apt-get install -qqy --no-install-recommends "${missing[@]}"; } >/dev/null ||
        die "cannot install ${missing[*]}; install them and run this again"
}

conda_client() {
    command -v micromamba || command -v mamba || command -v conda
}

# need_conda DIRECTORY FILE SPEC...: installs from conda-forge unless $tools/DIRECTORY/FILE exists.
need_conda() {
    local prefix=$tools/$1 file=$2 client
    shift 2
    [[ ! -e $prefix/$file ]] || return 0
    client=$(conda_client) ||
        die "$* comes from conda-forge: install micromamba, or put that package in $prefix"
    say "installing $* from conda-forge into $prefix"
    "$client" create -qy -p "$prefix" --override-channels -c conda-forge "$@" >/dev/null ||
        die "cannot install $* from conda-forge"
}

# need_pip DIRECTORY SPEC...: installs wheels from PyPI, without their dependencies, into a virtual
# environment $tools/DIRECTORY, unless that has been done.
need_pip() {
    local prefix=$tools/$1
    shift
    [[ ! -e $prefix/installed ]] || return 0
    say "installing $* from PyPI into $prefix"
    { python3 -m venv --clear "$prefix" &&
        "$prefix/bin/pip" install -q --disable-pip-version-check --no-deps --only-binary :all: "$@" &&
        touch "$prefix/installed"; } || die "cannot install $* from PyPI"
}

# need_cargo CRATE VERSION: installs a program from crates.io, and puts it on the PATH.
need_cargo() {
    local root=$tools/$1-$2
    if [[ ! -x $root/bin/$1 ]]; then
        say "installing $1 $2 into $root"
        env -u RUSTFLAGS -u CARGO_TARGET_DIR cargo install -q --locked --root "$root" "$1@$2" ||
            die "cannot install $1 $2"
    fi
    PATH=$root/bin:$PATH
}
