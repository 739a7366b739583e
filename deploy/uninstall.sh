#!/bin/sh
# Remove the pdaf service. /etc/pdaf, /var/lib/pdaf and the user that owns it are kept.
# With DESTDIR set, only the files staged there are removed.
set -eu
staging_root=${DESTDIR:-}
unit_file=$staging_root/etc/systemd/system/pdaf.service

[ $# -eq 0 ] || { echo "error: usage: sudo deploy/uninstall.sh" >&2; exit 2; }
if [ -z "$staging_root" ]; then
    [ "$(id -u)" -eq 0 ] || { echo "error: run this with sudo" >&2; exit 2; }
    [ ! -e "$unit_file" ] || systemctl disable --now pdaf.service
fi
rm -f "$unit_file" "$staging_root/etc/udev/rules.d/70-pdaf.rules" "$staging_root/usr/local/bin/pdaf"
rm -rf "$staging_root/opt/pdaf"
if [ -z "$staging_root" ]; then
    systemctl daemon-reload
    udevadm control --reload
fi
echo "pdaf is removed. Its configuration is still in /etc/pdaf, and its data in /var/lib/pdaf."
