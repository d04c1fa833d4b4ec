# shellcheck shell=bash
# Putting the programs and the test images in $TOOLS.

# Unpack Debian packages without installing them, so no system service appears.
unpack_debs() { # SUITE PACKAGE...
  local suite=$1 work=$TOOLS/apt-$1 uri deb
  shift
  # shellcheck disable=SC2016
  uri=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
  [[ $uri ]] || die "apt has no Debian source"
  rm -rf "$work" "${TOOLS:?}/$suite"
  mkdir -p "$work/lists/partial" "$work/cache"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $uri $suite main" \
    >"$work/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work/cache")
  "${apt[@]}" update
  chown _apt "$work"
  (cd "$work" && "${apt[@]}" download "${@/%//$suite}")
  for deb in "$work"/*.deb; do dpkg-deb -x "$deb" "$TOOLS/$suite"; done
  rm -rf "$work"
}

install_debs() { # PACKAGE...
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends --no-upgrade "$@" \
    >/dev/null
}

conda_env() { # NAME SPEC...
  rm -rf "${TOOLS:?}/$1"
  micromamba create -q -y -p "$TOOLS/$1" --override-channels -c conda-forge "${@:2}"
}

# Write a one-layer archive in the format of `docker save`.
pack_image() { # ROOTFS TAG CMD_JSON OUTPUT
  local work
  work=$(mktemp -d)
  tar -C "$1" --sort=name --mtime=@0 -cf "$work/layer.tar" .
  jq -n --arg arch "$(dpkg --print-architecture)" --argjson cmd "$3" \
    --arg layer "sha256:$(sha256sum <"$work/layer.tar" | cut -c1-64)" \
    '{architecture: $arch, os: "linux", created: "2025-01-01T00:00:00Z",
      config: {Env: ["PATH=/usr/local/bin:/usr/bin:/bin"], Cmd: $cmd},
      rootfs: {type: "layers", diff_ids: [$layer]}}' >"$work/config.json"
  jq -n --arg tag "$2" '[{Config: "config.json", RepoTags: [$tag], Layers: ["layer.tar"]}]' \
    >"$work/manifest.json"
  tar -C "$work" -cf "$4" manifest.json config.json layer.tar
  rm -rf "$work"
}

make_images() {
  local root=$TOOLS/images/rootfs applet
  rm -rf "$TOOLS/images"
  mkdir -p "$root"
  cp "$TOOLS/bin/catatonit" "$root/pause"
  pack_image "$root" "$PAUSE" '["/pause", "-P"]' "$TOOLS/images/pause.tar"
  mkdir -p "$root"/{bin,etc,root,tmp}
  chmod 1777 "$root/tmp"
  cp "$TOOLS/bookworm/bin/busybox" "$root/bin/"
  for applet in $("$root/bin/busybox" --list); do
    [[ -e $root/bin/$applet ]] || ln -s busybox "$root/bin/$applet"
  done
  printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n' >"$root/etc/passwd"
  printf 'root:x:0:\nnogroup:x:65534:\n' >"$root/etc/group"
  pack_image "$root" "$IMAGE" '["sh"]' "$TOOLS/images/busybox.tar"
  make_libc_images "$root"
  rm -rf "$root"
}

# Busybox with one libc each, for programs that a test mounts.
make_libc_images() { # BUSYBOX_ROOTFS
  local root=$TOOLS/images/libc name machine subdir=linux-64
  machine=$(uname -m)
  [[ $machine == x86_64 ]] || subdir=linux-$machine
  for name in 2.17 2.31 2.39 musl; do
    cp -a "$1" "$root"
    case $name in
      musl) mkdir "$root/lib" && cp -L "$TOOLS"/bookworm/lib/ld-musl-* "$root/lib/" ;;
      2.31)
        unpack_debs bullseye libc6
        cp -a "$TOOLS"/bullseye/lib* "$root/"
        ;;
      *)
        conda_env sysroot "sysroot_$subdir=$name"
        mkdir "$root/lib64" && ln -s lib64 "$root/lib"
        cp -L "$TOOLS"/sysroot/*-conda-linux-gnu/sysroot/lib64/{ld-linux*,lib{c,dl,pthread}.so.?} \
          "$root/lib64/"
        ;;
    esac
    pack_image "$root" "localhost/lab/libc:$name" '["sh"]' "$TOOLS/images/libc-$name.tar"
    [[ $name != 2.39 ]] || make_cluster_images "$root"
    rm -rf "$root" "${TOOLS:?}"/{sysroot,bullseye}
  done
}

# Stand-ins for the two public images that the Helm chart is built on.
make_cluster_images() { # GLIBC_ROOTFS
  cp -L "$TOOLS"/sysroot/*-conda-linux-gnu/sysroot/lib64/lib{m,resolv,rt,util}.so.? "$1/lib64/"
  install -D "$TOOLS/kube/bin/kube-scheduler" "$1/usr/local/bin/kube-scheduler"
  pack_image "$1" localhost/lab/kube-scheduler:latest '["sh"]' "$TOOLS/images/kube-scheduler.tar"
  rm -rf "$1/usr/local"
  conda_env python python=3.11 pip libstdcxx
  mv "$TOOLS/python" "$1/usr/local"
  rm -rf "$1"/usr/local/{conda-meta,include,man,share,lib/lib{?san,tcl,tk}*,lib/{tcl,tk}*}
  pack_image "$1" localhost/lab/python:3.11 '["sh"]' "$TOOLS/images/python.tar"
}

installed() {
  [[ $(cat "$TOOLS/revision" 2>/dev/null) == "$TOOLS_REVISION" ]]
}

cmd_install() {
  mkdir -p "$TOOLS/bin"
  exec 9>"$TOOLS/lock"
  flock 9
  # Without systemd-sysv, this does not become the machine's init.
  [[ -x /lib/systemd/systemd && -e /lib/systemd/system/dbus.service ]] || install_debs dbus systemd
  if installed; then return; fi
  command -v micromamba >/dev/null || die "micromamba is needed"
  install_debs curl iproute2 iptables jq openssl
  unpack_debs bookworm busybox-static catatonit containerd containernetworking-plugins \
    docker-registry docker.io musl runc tini
  unpack_debs trixie containerd docker-cli docker.io etcd-server prometheus promtool
  conda_env kube kubernetes-server=1.34 kubernetes-client=1.34 kubernetes-helm
  conda_env podman podman=5.8
  conda_env skopeo skopeo=1.22
  # The vendors' own libraries, which load without a GPU.
  [[ $(uname -m) != x86_64 ]] || conda_env drivers cuda-compat hip-runtime-amd=6.3
  ln -sf ../bookworm/usr/bin/{catatonit,docker-registry} ../podman/bin/{podman,runc} "$TOOLS/bin/"
  ln -sf ../skopeo/bin/skopeo "$TOOLS/bin/"
  ln -sf ../bookworm/usr/bin/tini-static "$TOOLS/bin/docker-init"
  rm -f "$TOOLS"/{bookworm,trixie}/usr/bin/docker-init # dangling outside a real install
  make_images
  echo "$TOOLS_REVISION" >"$TOOLS/revision"
}
