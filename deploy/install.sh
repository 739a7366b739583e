#!/bin/sh
# Install or upgrade the pdaf service on Raspberry Pi OS Bookworm or Trixie, from this checkout.
# The service takes the camera from every other program. The configuration and all data are kept.
# With DESTDIR set, only the unit, the rules and the configuration are staged there.
set -eu
umask 022
script_directory=$(cd "$(dirname "$0")" && pwd)
staging_root=${DESTDIR:-}

exit_with_error() { echo "error: $*" >&2; exit 2; }

install_program() {
    apt-get update
    apt-get install --yes --no-install-recommends \
        python3-venv python3-numpy python3-picamera2 python3-dev gcc
    # picamera2 comes from apt and is built against apt's numpy, which pip must not replace.
    numpy=$(/usr/bin/python3 -c 'import numpy; print(numpy.__version__)')
    /usr/bin/python3 -m venv --system-site-packages /opt/pdaf
    /opt/pdaf/bin/pip install "numpy==$numpy" "$script_directory/.."
    ln -sf /opt/pdaf/bin/pdaf /usr/local/bin/pdaf
    getent group pdaf >/dev/null || groupadd --system pdaf
    getent passwd pdaf >/dev/null ||
        useradd --system --gid pdaf --home-dir /var/lib/pdaf --shell /usr/sbin/nologin pdaf
}

install_files() {
    install -D -m 644 "$script_directory/pdaf.service" "$staging_root/etc/systemd/system/pdaf.service"
    install -D -m 644 "$script_directory/70-pdaf.rules" "$staging_root/etc/udev/rules.d/70-pdaf.rules"
    [ -e "$staging_root/etc/pdaf/pdaf.toml" ] ||
        install -D -m 644 "$script_directory/pdaf.toml" "$staging_root/etc/pdaf/pdaf.toml"
}

start_service() {
    udevadm control --reload
    udevadm trigger --subsystem-match=tty
    systemctl daemon-reload
    systemctl enable pdaf.service
    systemctl restart pdaf.service || exit_with_error "pdaf did not start; see journalctl -u pdaf"
    echo "pdaf is running. To command it without sudo: sudo usermod -aG pdaf USER"
}

print_camera_notice() {
    cat <<NOTICE
Note: the pdaf service takes the camera, now and at every boot. While it runs, no picamera2 or
rpicam program can open the camera.
  To release it for a while:      pdaf ctl standby on     (resume with: pdaf ctl standby off)
  To release it for good:         sudo systemctl disable --now pdaf
  To focus inside your program:   use pdaf.Picamera2Autofocus, without the service
NOTICE
}

[ $# -eq 0 ] || exit_with_error "usage: sudo deploy/install.sh"
if [ -n "$staging_root" ]; then
    install_files
    print_camera_notice
    exit
fi
[ "$(id -u)" -eq 0 ] || exit_with_error "run this with sudo"
grep -Eq '^VERSION_CODENAME=(bookworm|trixie)$' /etc/os-release ||
    exit_with_error "this needs Raspberry Pi OS Bookworm or Trixie"
[ "$(dpkg --print-architecture)" != armhf ] ||
    exit_with_error "onnxruntime has no 32-bit ARM wheel; use the 64-bit Raspberry Pi OS"
install_program
install_files
print_camera_notice
start_service
