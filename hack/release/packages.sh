#!/usr/bin/env bash
# Packs the release's agent as a deb and an rpm, into dist/release/.
#
#   hack/release/packages.sh amd64|arm64
set -euo pipefail
cd "$(dirname "$0")/../.."
# shellcheck source=hack/release/common.sh
source hack/release/common.sh

arch=$1
need dpkg-deb:dpkg rpmbuild:rpm
new_work_directory
umask 022
root=$work/root

# script FILE CONDITION NAME: a package's script that runs packaging/NAME.sh if the condition holds.
# shellcheck disable=SC2016 # The package's shell expands $1.
script() {
    printf '#!/bin/sh\nset -e\n[ "$1" %s ] || exit 0\n' "$2" >"$1"
    grep -v '^# shellcheck' "packaging/$3.sh" >>"$1"
    chmod 755 "$1"
}

install -D -m 755 "$(release_file byoh-hostagent "$arch")" "$root/usr/bin/byoh-hostagent"
install -D -m 644 -t "$root/usr/lib/systemd/system" config/agent/byoh-hostagent.service
sed -i 's|^ExecStart=/usr/local/bin/|ExecStart=/usr/bin/|' "$root/usr/lib/systemd/system/byoh-hostagent.service"
# A proxy's address may hold a password.
install -D -m 600 config/agent/byoh-hostagent.default "$root/etc/default/byoh-hostagent"
install -D -m 644 LICENSE "$root/usr/share/doc/byoh-hostagent/copyright"

script "$work/post" '-ge 1' after-install
script "$work/preun" '-eq 0' before-removal
script "$work/postun" '-eq 0' after-removal
rpmbuild --quiet -bb --target "$(machine "$arch")-linux" packaging/rpm/byoh-hostagent.spec \
    -D "_topdir $work/rpm" -D "_dbpath $work/rpm/db" -D "_buildhost localhost" \
    -D "use_source_date_epoch_as_buildtime 1" -D "clamp_mtime_to_source_date_epoch 1" \
    -D "byoh_version $package_version" -D "byoh_root $root" -D "byoh_scripts $work" >/dev/null
mv "$work"/rpm/RPMS/*/*.rpm "$release"

kilobytes=$(du -sk --apparent-size "$root" | cut -f1)
sums=$(cd "$root" && find usr -type f -exec md5sum {} + | sort -k2)
install -D -m 644 -t "$root/DEBIAN" packaging/deb/{control,conffiles}
sed -i "s/@VERSION@/$package_version/; s/@ARCH@/$arch/; s/@KILOBYTES@/$kilobytes/" "$root/DEBIAN/control"
echo "$sums" >"$root/DEBIAN/md5sums"
script "$root/DEBIAN/postinst" '= configure' after-install
script "$root/DEBIAN/prerm" '= remove' before-removal
script "$root/DEBIAN/postrm" '= remove' after-removal
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$release" >/dev/null
