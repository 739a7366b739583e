# unpack_debian_tree DIRECTORY RELEASE ARCHITECTURE PACKAGE...
# Replace DIRECTORY with the files of the packages and their dependencies. Nothing is installed.
unpack_debian_tree() {
    local tree=$1 release=$2 architecture=$3 state package
    state=$(mktemp -d)
    rm -rf "$tree"
    mkdir -p "$state"/{lists/partial,archives/partial,none} "$tree"/usr/{lib,lib64}
    ln -s usr/lib usr/lib64 "$tree/"
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]" \
        "http://deb.debian.org/debian $release main" >"$state/sources.list"
    local apt=(apt-get -qq -o Dir::State="$state" -o Dir::State::status=/dev/null
        -o Dir::Cache="$state" -o Dir::Etc::SourceList="$state/sources.list"
        -o Dir::Etc::SourceParts="$state/none"
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends "${@:4}"
    for package in "$state"/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$package" | tar -x --keep-directory-symlink -C "$tree"
    done
    rm -rf "$state"
}
