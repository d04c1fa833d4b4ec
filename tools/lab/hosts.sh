# shellcheck shell=bash
# Hosts, their daemons and their registries.

open_state() {
  [[ $DIR ]] || die "choose a state directory with -d DIR or LAB_DIR"
  DIR=$(realpath -m "$DIR")
  [[ $DIR =~ ^[A-Za-z0-9/._-]{2,48}$ ]] ||
    die "the state path must be at most 48 plain characters (it holds Unix sockets): $DIR"
  case $DIR/ in
    /etc/* | /run/* | /var/lib/* | /var/log/*) die "$DIR would be hidden inside the hosts" ;;
  esac
  ID=lab-$(sha256sum <<<"$DIR" | cut -c1-8)
}

lock_state() {
  if [[ ! -e $DIR/.lab ]]; then
    mkdir -p "$DIR"
    [[ -z $(ls -A "$DIR") ]] || die "$DIR is not empty and is not a lab directory"
    chmod 700 "$DIR"
  fi
  exec 9>>"$DIR/.lab"
  flock 9
}

hosts() {
  local file
  for file in "$DIR"/*/cgroups; do
    if [[ -e $file ]]; then basename "${file%/*}"; fi
  done
}

# Start time of a live process; with the PID it rules out PID reuse.
birth() { sed 's/.*) //' "/proc/$1/stat" 2>/dev/null | awk '$1 != "Z" {print $20}'; }

host_pid() { # HOST: print the PID of its init, or fail
  local pid born
  [[ -s $DIR/$1/init.pid ]] || return 1
  read -r pid born <"$DIR/$1/init.pid"
  [[ $born && $(birth "$pid") == "$born" ]] && echo "$pid"
}

running() { host_pid "$1" >/dev/null; }

# The host's cgroups are children of the caller's, so the caller's limits still apply.
make_cgroups() {
  local controllers path parent
  while IFS=: read -r _ controllers path; do
    controllers=${controllers#name=}
    parent=/sys/fs/cgroup/${controllers:-unified}${path%/}
    [[ -d $parent ]] || continue
    mkdir -p "$parent/$ID-$1"
    echo "$parent/$ID-$1"
    if [[ $controllers == cpuset ]]; then
      cat "$parent/cpuset.cpus" >"$parent/$ID-$1/cpuset.cpus"
      cat "$parent/cpuset.mems" >"$parent/$ID-$1/cpuset.mems"
    fi
  done </proc/self/cgroup >"$DIR/$1/cgroups"
}

join_cgroups() {
  local cgroup
  while read -r cgroup; do echo "$BASHPID" >"$cgroup/cgroup.procs"; done <"$DIR/$1/cgroups"
}

enter() { # HOST CMD...: replace this process with CMD on HOST
  local pid
  pid=$(host_pid "$1") || die "host $1 is not up"
  join_cgroups "$1"
  exec nsenter -t "$pid" -m -n -p -u -i -C \
    env -C "$PWD" -u CONTAINER_HOST "PATH=$TOOLS_PATH:$PATH" \
    "KUBECONFIG=$DIR/kube/admin.conf" "DOCKER_HOST=unix://$DIR/docker/run/docker.sock" \
    "KUBECACHEDIR=$DIR/kube/cache" PODMAN_IGNORE_CGROUPSV1_WARNING=1 \
    "CONTAINERS_CONF=$DIR/podman/containers.conf" "${@:2}" 9>&-
}

on() { (enter "$@"); }

# Runs as PID 1 of a new host.
cmd_init() {
  local home=$DIR/$1 name type options target setting cgroup_mounts
  [[ $$ == 1 ]] || die "internal command"
  hostname "$1"

  cgroup_mounts=$(findmnt -rn -t cgroup,cgroup2 -o FSTYPE,FS-OPTIONS,TARGET)
  umount -Rl /sys
  mount -t sysfs sysfs /sys
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while read -r type options target; do
    mkdir -p "$target"
    mount -t "$type" -o "$options" "$type" "$target"
  done <<<"$cgroup_mounts"

  mount -t overlay -o "lowerdir=/etc,upperdir=$home/etc,workdir=$home/etc.work" overlay /etc
  for name in run var/lib var/log; do mount --bind "$home/$name" "/$name"; done
  rm -f /etc/resolv.conf /etc/hosts
  : >/etc/resolv.conf
  echo "127.0.0.1 localhost $1" >/etc/hosts

  # These sysctls belong to the whole machine. Make them read-only, and show the
  # kubelet the values that it would otherwise write.
  for name in fs kernel vm; do mount --bind -o ro "/proc/sys/$name" "/proc/sys/$name"; done
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    name=${setting%=*}
    echo "${setting#*=}" >"/run/sysctl-${name##*/}"
    mount --bind -o ro "/run/sysctl-${name##*/}" "/proc/sys/$name"
  done

  ip link set lo up
  [[ $1 != systemd ]] || boot_systemd
  mount --make-rshared /
  touch /run/booted
  exec "$TOOLS/bin/catatonit" -P
}

wait_for() { # LOG CMD...
  local deadline=$((SECONDS + 90))
  until "${@:2}" >/dev/null 2>&1; do
    if ((SECONDS > deadline)); then
      tail -n 15 "$1" >&2
      die "timed out waiting for: ${*:2} (see $1)"
    fi
    sleep 0.2
  done
}

host_up() {
  local home=$DIR/$1 parent pid
  if running "$1"; then return; fi
  [[ -d /sys/fs/cgroup/memory ]] || die "only cgroup v1 (hybrid) machines are supported"
  # It keeps its /etc and /var from boot to boot.
  if [[ $1 == systemd ]]; then host_stop "$1"; else host_down "$1"; fi
  mkdir -p "$home"/{etc,etc.work,pid,run/cdi,var/lib,var/log} "$DIR/logs"
  make_cgroups "$1"
  ip netns add "$ID-$1"
  (
    join_cgroups "$1"
    exec setsid nsenter "--net=/run/netns/$ID-$1" \
      unshare --mount --pid --uts --ipc --cgroup --fork --mount-proc "$SELF" -d "$DIR" _init "$1"
  ) </dev/null >>"$DIR/logs/$1-init.log" 2>&1 9>&- &
  parent=$!
  wait_for "$DIR/logs/$1-init.log" test -e "$home/run/booted"
  pid=$(pgrep -P "$parent")
  echo "$pid $(birth "$pid")" >"$home/init.pid"
}

remove_cgroup() { [[ ! -d $1 ]] || find "$1" -depth -type d -delete; }

# Ending a host's init makes the kernel end its PID namespace, containers included.
host_stop() {
  local pid cgroup
  [[ -e $DIR/$1/cgroups ]] || return 0
  if pid=$(host_pid "$1"); then kill -KILL "$pid"; fi
  while read -r cgroup; do
    # Paused containers cannot exit until they are thawed.
    [[ ! -d $cgroup ]] || find "$cgroup" -name freezer.state -exec sh -c 'echo THAWED >"$1"' - {} \;
  done <"$DIR/$1/cgroups"
  while read -r cgroup; do wait_for /dev/null remove_cgroup "$cgroup"; done <"$DIR/$1/cgroups"
  if [[ -e /run/netns/$ID-$1 ]]; then ip netns delete "$ID-$1"; fi
  rm -rf --one-file-system "${DIR:?}/$1/run"
}

host_down() {
  [[ -e $DIR/$1/cgroups ]] || return 0
  host_stop "$1"
  rm -rf --one-file-system "${DIR:?}/$1"
}

# A daemon's recorded PID is the one in its host's PID namespace.
alive() { [[ -s $DIR/$1/pid/$2 && -d /proc/$(host_pid "$1")/root/proc/$(<"$DIR/$1/pid/$2") ]]; }
gone() { ! alive "$@"; }

daemon() { # HOST NAME CMD...
  if alive "$1" "$2"; then return; fi
  # shellcheck disable=SC2016
  on "$1" setsid -f env -C / -u HTTP_PROXY -u HTTPS_PROXY -u http_proxy -u https_proxy \
    sh -c 'echo $$ >"$0"; exec "$@"' "$DIR/$1/pid/$2" "${@:3}" \
    </dev/null >>"$DIR/logs/$1-$2.log" 2>&1
}

load_image() { # HOST ARCHIVE
  case $1 in
    docker | podman) on "$1" "$1" load -q -i "$2" ;;
    node*) on "$1" ctr -n k8s.io images import "$2" ;;
  esac >/dev/null
}

# Every host has a registry on its own loopback; all of them share one store.
registry_up() {
  cat >"$DIR/$1/registry.yaml" <<END
version: 0.1
storage: {filesystem: {rootdirectory: $DIR/registry}, delete: {enabled: true}}
http: {addr: "127.0.0.1:5000"}
END
  daemon "$1" registry docker-registry serve "$DIR/$1/registry.yaml"
  wait_for "$DIR/logs/$1-registry.log" on "$1" curl -sf --noproxy '*' http://127.0.0.1:5000/v2/
}

# The same store on port 5001, behind the login lab:lab-password.
private_registry_up() {
  # shellcheck disable=SC2016
  echo 'lab:$2b$04$6bF9HWbOhfx5lHSGobvghuYx7SsjYqnaVTcyK9eDjsgJFph4ZzZX6' >"$DIR/$1/htpasswd"
  daemon "$1" private-registry env REGISTRY_HTTP_ADDR=127.0.0.1:5001 \
    REGISTRY_AUTH_HTPASSWD_REALM=lab "REGISTRY_AUTH_HTPASSWD_PATH=$DIR/$1/htpasswd" \
    docker-registry serve "$DIR/$1/registry.yaml"
  wait_for "$DIR/logs/$1-private-registry.log" \
    on "$1" curl -sf --noproxy '*' -u lab:lab-password http://127.0.0.1:5001/v2/
}
