#!/bin/bash
# Makes a guest's disks and SSH key in DIRECTORY, with no loop device. Runs in a mount namespace of its own.
#
#   guest-disk.sh ROOT DIRECTORY NAME ADDRESS [SOURCE:TARGET:MODE...]      what else to copy onto the disk
set -euo pipefail
base=$1 name=$3 address=$4
mkdir -p "$2"/{root,upper,work}
cd "$2"
shift 4
umask 022
mount -t overlay overlay -o "lowerdir=$base,upperdir=upper,workdir=work" root

echo "$name" >root/etc/hostname
printf '127.0.0.1 localhost\n%s %s\n' "$address" "$name" >root/etc/hosts
echo 'nameserver 10.77.0.1' >root/etc/resolv.conf
tr -d - </proc/sys/kernel/random/uuid >root/etc/machine-id
printf '[Match]\nName=eth0\n[Network]\nAddress=%s/16\nGateway=10.77.0.1\n' "$address" >root/etc/systemd/network/lab.network
# A switch of process is what costs the emulator most. With the usual time slices, a control plane never gets going.
cat >root/etc/systemd/system/long-time-slices.service <<'UNIT'
[Service]
Type=oneshot
WorkingDirectory=/sys/kernel/debug/sched
ExecStart=sh -c 'echo 1 >/sys/devices/system/cpu/cpu1/online'
ExecStart=sh -c 'echo NO_WAKEUP_PREEMPTION >features; for file in min_granularity_ns base_slice_ns latency_ns; do \
  [ ! -e $$file ] || echo 20000000 >$$file; done'

[Install]
WantedBy=multi-user.target
UNIT
chroot root systemctl --quiet enable systemd-networkd long-time-slices
chroot root systemctl --quiet mask timers.target
ln -s /opt/lab/byoh-hostagent root/usr/local/bin

chroot root useradd --create-home --shell /bin/bash dev
ssh-keygen -q -t ed25519 -N '' -f key
for home in root/root root/home/dev; do install -D -m 644 key.pub $home/.ssh/authorized_keys; done
[[ ! -d root/etc/sudoers.d ]] || echo 'dev ALL=(ALL) NOPASSWD:ALL' >root/etc/sudoers.d/dev

for copy; do
    IFS=: read -r source target _ <<<"$copy"
    if [[ -d $source ]]; then mkdir -p "root$target"; else install -D /dev/null "root$target"; fi
    mount --bind -o ro "$source" "root$target"
done

swap_uuid=$(</proc/sys/kernel/random/uuid)
printf '/dev/vda1 / ext4 noinit_itable 0 0\nUUID=%s none swap sw 0 0\n' "$swap_uuid" >root/etc/fstab
truncate -s 25G disk.img spare.img
printf 'label: gpt\nstart=1MiB,size=24GiB,type=linux\nsize=512MiB,type=swap\n' | sfdisk --quiet disk.img
mke2fs -q -t ext4 -E offset=1048576 -d root disk.img 24G
install -m 600 /dev/null swap
truncate -s 512M swap
mkswap --quiet --uuid "$swap_uuid" swap
dd if=swap of=disk.img bs=1M count=1 seek=$((1 + 24 * 1024)) conv=notrunc status=none
