#!/bin/sh
# Process 1 of the guest in guest.py. The kernel passes `folder`, `python` and `tests` from its command line.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

mount -t proc proc /proc
mount -t sysfs sysfs /sys
ln -s /proc/self/fd /dev/fd
mkdir /dev/shm
for writable in /dev/shm /run /var/lib/nfs /var/lib/samba /var/cache/samba /var/log; do
    mount -t tmpfs tmpfs $writable
done
mount -t ext4 /dev/ubda "$folder/disk"
mount -t hostfs -o "$folder/shared" hostfs "$folder/shared"
mkdir -m 1777 "$folder/disk/tmp" "$folder/disk/export"
hostname guest
ip link set lo up

mkdir -p /run/root/lib
ln -s /usr/lib/uml/modules /run/root/lib/modules
modprobe --dirname /run/root --all nfsd nfsv3 nfsv4 \
    ctr seqiv ghash-generic drbg jitterentropy_rng cmac hmac gcm ccm ecb sha512_generic nls_utf8 cifs

# No client has locks to reclaim, so the grace period is ended at once.
mkdir /var/lib/nfs/v4recovery /run/rpcbind
touch /var/lib/nfs/etab /var/lib/nfs/rmtab
mount -t nfsd nfsd /proc/fs/nfsd
rpcbind
exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check "127.0.0.1:$folder/disk/export"
rpc.mountd
rpc.nfsd --grace-time 10 4
echo Y >/proc/fs/nfsd/v4_end_grace
echo Y >/proc/fs/lockd/nlm_end_grace

mkdir /var/lib/samba/private /var/log/samba /run/samba
cat >/run/smb.conf <<END
[global]
map to guest = Bad User
guest account = root
load printers = no
smb ports = 445
[export]
path = $folder/disk/export
guest ok = yes
read only = no
END
smbd --daemon --configfile /run/smb.conf

export TMPDIR="$folder/disk/tmp" PYTHONPATH="$tests" LANG=C.UTF-8
"$python" -m support.guest_agent "$folder"
