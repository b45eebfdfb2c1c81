#!/bin/busybox sh
# The guest's first process. If it exits the kernel panics, which ends QEMU too.
set -e
/bin/busybox mkdir -p /proc /sys /dev /run /tmp /etc /var/lib
/bin/busybox --install -s /bin
export PATH=/bin

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount -t tmpfs tmpfs /tmp

# The kernel runs /sbin/modprobe when it wants a module.
ln -s /bin /sbin
mkdir -p /lib/modules
ln -s /modules "/lib/modules/$(uname -r)"
for module in $(cat /modules/at-boot); do
	modprobe "$module"
done

# Two consoles of their own keep the script's output and status apart from the kernel's messages.
until [ -c /dev/hvc1 ]; do sleep 0.1; done
exec >/dev/hvc0 2>&1
stty -F /dev/hvc0 -opost
status=0
sh /script || status=$?
echo "$status" >/dev/hvc1
poweroff -f
