# rpm.sh defines packager, and the macros that start with hookway_.

# The binary is static and finished, so nothing is stripped, split off or searched for libraries.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name: hookway
Version: %{hookway_version}
Release: 1
Summary: %(head -n 1 '%{hookway_sources}/package/description.txt')
License: Apache-2.0
Group: System/Management
AutoReqProv: no
# Only capture needs nft, so a worker or a laptop can do without it.
Recommends: nftables

%description
%(tail -n +2 '%{hookway_sources}/package/description.txt')

%install
'%{hookway_sources}/files.sh' '%{hookway_binary}' '%{buildroot}'
install -D -m 644 '%{hookway_sources}/../../LICENSE' '%{buildroot}/usr/share/licenses/hookway/LICENSE'

%post -f %{hookway_scripts}/after-install.sh

%preun -f %{hookway_scripts}/before-removal.sh

%files
/usr/bin/hookway
/usr/bin/kubectl-hookway
/usr/share/bash-completion
/usr/share/fish
/usr/share/zsh
%doc /usr/share/doc/hookway
%doc /usr/share/man/man1/*
%license /usr/share/licenses/hookway

%changelog
* %{hookway_date} %{packager} - %{version}-%{release}
- Hookway %{version}. The repository's history lists the changes.
