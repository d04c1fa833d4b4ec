# shellcheck shell=bash
# A host whose init is the machine's own systemd, which can be shut down and booted again.

# The only stock units that it sees, so nothing sets sysctls, devices, modules, consoles or the time.
SYSTEMD_UNITS=({basic,final,local-fs,multi-user,network-online,poweroff,shutdown,sysinit,umount}.target
  systemd-{poweroff.service,journald.service,journald.socket} dbus.{service,socket} user.slice)
# Without these it cannot mount, swap, load a module, or set the clock or the console.
SYSTEMD_DROPPED=-sys_admin,-sys_boot,-sys_module,-sys_rawio,-sys_time,-sys_tty_config,-syslog,-mknod
SYSTEMD_DROPPED+=,-audit_control,-audit_read,-audit_write,-bpf,-mac_admin,-wake_alarm,-block_suspend

up_systemd() {
  host_up systemd
  wait_for "$DIR/logs/systemd-init.log" on systemd systemctl is-active multi-user.target
}

# The last step of the host's init.
boot_systemd() {
  local stock=/run/lab/stock name
  mkdir -p "$stock" /run/lab/{dev,empty} /run/lock
  for name in "${SYSTEMD_UNITS[@]}"; do cp "/lib/systemd/system/$name" "$stock"; done
  mkdir "$stock"/{sysinit,multi-user}.target.wants
  ln -s ../dbus.service "$stock/multi-user.target.wants"
  ln -s ../systemd-journald.service "$stock/sysinit.target.wants"
  mount --bind -o ro "$stock" /lib/systemd/system
  mount --bind -o ro /run/lab/empty /lib/systemd/system-generators
  if [[ ! -e /etc/systemd/lab ]]; then
    rm -rf /etc/systemd/* /etc/machine-id
    mkdir /etc/systemd/system
    systemd-id128 new >/etc/machine-id
    : >/etc/systemd/lab
  fi

  cat /proc/sys/kernel/random/uuid >/run/lab/boot_id
  mount --bind -o ro /run/lab/boot_id /proc/sys/kernel/random/boot_id
  mount -t tmpfs -o mode=755 tmpfs /run/lab/dev
  cp -a /dev/{null,zero,full,random,urandom,fd,stdin,stdout,stderr} /run/lab/dev
  mkdir /run/lab/dev/{pts,shm}
  mount --bind /run/lab/dev /dev
  for name in /dev/shm /run/lock; do mount -t tmpfs tmpfs "$name"; done
  mount -t devpts -o newinstance devpts /dev/pts
  # `bind` makes these apply to this namespace's view, and not to the file systems.
  mount -o remount,bind,ro /sys
  mount -o remount,bind,ro /

  touch /run/booted
  exec env -i -C / container=lab "$(command -v setpriv)" "--bounding-set=$SYSTEMD_DROPPED" \
    /lib/systemd/systemd --unit=multi-user.target
}
