#!/usr/bin/env bash
# Makes the images that lab clusters pull, from the programs in .tools/: FOLDER/blobs/<digest>, and
# FOLDER/tags/<name>:<tag> holding a manifest's digest.
#
#   hack/images.sh FOLDER KUBERNETES_VERSION...
set -euo pipefail
out=$1
shift
root=$(realpath .tools/host-root/root)
files=$out/files
case $(uname -m) in x86_64) architecture=amd64 ;; *) architecture=arm64 ;; esac
umask 022
mkdir "$out/blobs" "$out/tags" "$files"

# Stores standard input and prints its descriptor.
blob() {
    local digest
    cat >"$out/blob"
    digest=sha256:$(sha256sum <"$out/blob" | cut -d' ' -f1)
    mv "$out/blob" "$out/blobs/$digest"
    printf '{"mediaType":"application/vnd.oci.image.%s","size":%s,"digest":"%s"}' "$1" "$(stat -c %s "$out/blobs/$digest")" "$digest"
}

digests() { grep -o '"sha256:[0-9a-f]*"' | paste -sd,; }

# Stores what was added since the last layer.
layer() {
    tar -C "$files" --owner=0 --group=0 --mtime=@0 --sort=name -c . | blob layer.v1.tar
    rm -r "$files" && mkdir "$files"
}

add() { install -D -m 755 "$1" "$files$2"; }

# Adds files of the hosts' root, with the libraries that they need.
add_from_root() {
    local file library
    for file; do
        [[ ! -e $files$file ]] || continue
        add "$root$file" "$file"
        for library in $(readelf -d "$root$file" | sed -n 's/.*(NEEDED).*\[\(.*\)\]/\1/p'); do
            add_from_root "$libraries/$library"
        done
    done
}

# image NAME:TAG ENTRYPOINT LAYERS
image() {
    local config environment='"PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin","ETCD_UNSAFE_NO_FSYNC=true"'
    config=$(printf '{"architecture":"%s","os":"linux","config":{"Env":[%s],"Entrypoint":[%s]},"rootfs":{"type":"layers","diff_ids":[%s]}}' \
        $architecture "$environment" "${2:+\"$2\"}" "$(digests <<<"$3")" | blob config.v1+json)
    printf '{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":%s,"layers":[%s]}' "$config" "$3" |
        blob manifest.v1+json | digests | tr -d '"\n' >"$out/tags/$1"
}

libraries=/usr/lib/$(uname -m)-linux-gnu

add .tools/host-root/packages/bin/busybox /bin/busybox
for applet in $("$files/bin/busybox" --list | grep -vx busybox); do ln -s busybox "$files/bin/$applet"; done
add hack/images/pause.sh /pause
install -d -m 1777 "$files/tmp"
add_from_root "$libraries"/lib{c.so.6,resolv.so.2,pthread.so.0,dl.so.2}
loader=$(readelf -l "$root/usr/bin/curl" | sed -n 's/.*interpreter: \(.*\)\]/\1/p')
add "$root$libraries/${loader##*/}" "$loader"
base=$(layer)
image busybox:lab "" "$base"

add_from_root /usr/sbin/{xtables-nft-multi,nft,conntrack}
for extension in "$root$libraries"/xtables/*.so; do add_from_root "${extension#"$root"}"; done
for name in ip{,6}tables{,-save,-restore}; do ln -s xtables-nft-multi "$files/usr/sbin/$name"; done
packet_filter=$(layer)

kubernetes_images() {
    local programs=.tools/kubernetes-$1 reference name
    for reference in $("$programs/kubeadm" config images list --kubernetes-version "v$1"); do
        reference=${reference##*/}
        name=${reference%:*}
        case $reference in
        pause:*) image "$reference" /pause "$base" ;;
        coredns:*)
            add .tools/coredns/coredns /coredns
            image "$reference" /coredns "$base,$(layer)"
            ;;
        etcd:3.5.*)
            add .tools/old-etcd/etcd /usr/local/bin/etcd
            image "$reference" "" "$base,$(layer)"
            ;;
        etcd:*)
            add .tools/etcd/etcd /usr/local/bin/etcd
            add .tools/etcdutl/etcdutl /usr/local/bin/etcdutl
            image "$reference" "" "$base,$(layer)"
            ;;
        kube-proxy:*)
            add hack/images/kube-proxy.sh /usr/local/bin/kube-proxy
            add "$programs/$name" /usr/libexec/kube-proxy
            image "$reference" "" "$base,$packet_filter,$(layer)"
            ;;
        *)
            add "$programs/$name" "/usr/local/bin/$name"
            image "$reference" "" "$base,$(layer)"
            ;;
        esac
    done
}

add_from_root /usr/bin/curl
add hack/images/kube-vip.sh /kube-vip
image kube-vip:stand-in /kube-vip "$base,$(layer)"

# Kubernetes' images of etcd 3.5 have no etcdutl.
add .tools/old-etcdutl/etcdutl /usr/local/bin/etcdutl
image etcdutl:3.5 "" "$base,$(layer)"

for version; do kubernetes_images "$version"; done
rmdir "$files"
