# Packs the files that hack/release/packages.sh has laid out. The payload is gzip, which every rpm reads.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio
%global debug_package %{nil}

Name: byoh-hostagent
Version: %{byoh_version}
Release: 1
Summary: Makes this host available to Cluster API
License: Apache-2.0
AutoReqProv: no
Requires: systemd
Recommends: ca-certificates

%description
The agent enrolls with a management cluster, turns the host into a Kubernetes
node when a machine claims it, and resets it when it is released.
Start with `byoh-hostagent enroll`.

%install
cp -a %{byoh_root}/. %{buildroot}

%post -f %{byoh_scripts}/post
%preun -f %{byoh_scripts}/preun
%postun -f %{byoh_scripts}/postun

%files
%defattr(-,root,root)
/usr/bin/byoh-hostagent
/usr/lib/systemd/system/byoh-hostagent.service
%config(noreplace) /etc/default/byoh-hostagent
%dir /usr/share/doc/byoh-hostagent
%license /usr/share/doc/byoh-hostagent/copyright
