# Container images that are assembled from Debian's packages, so that no test needs a public registry. The images
# `postgres`, `redis`, `nginx` and `python` are used like the images of those names on Docker Hub. Each is an OCI layout.
{ pkgs }:
let
  debian = import <store/pkgs/debian.nix>;
  unpack =
    packages:
    debian.tree {
      name = "image-files";
      inherit packages;
    };
in
rec {
  busybox = "${unpack "busybox-static"}/usr/bin/busybox";

  # Creates a layer with the files that `script` creates in an empty directory. The shell function `take` copies files
  # from a tree of unpacked packages.
  layer =
    name: script:
    pkgs.runCommand "${name}-layer" { } ''
      take() { tree=$1; shift; (cd "$tree"; tar -c --mode=u+w "$@") | tar -x; }
      mkdir files; cd files
      ${script}
      tar -c --sort=name --owner=0 --group=0 --numeric-owner --mtime=@1 . | gzip -1n > "$out"
    '';

  # Creates an image from layers and from the settings that Docker calls `Config`.
  layout =
    name: layers: settings:
    pkgs.runCommand "${name}-image" { settings = builtins.toJSON settings; } ''
      mkdir -p "$out/blobs/sha256"
      sum() { sha256sum | cut -c -64; }
      # Adds the standard input as a blob of the given type, and prints its descriptor.
      add() {
        cat > blob; digest=$(sum < blob)
        echo "{\"mediaType\": \"application/vnd.oci.image.$1\", \"digest\": \"sha256:$digest\", \"size\": $(wc -c < blob)}"
        mv blob "$out/blobs/sha256/$digest"
      }
      layers=$(for layer in ${toString layers}; do add layer.v1.tar+gzip < "$layer"; done | paste -sd,)
      ids=$(for layer in ${toString layers}; do echo "\"sha256:$(zcat < "$layer" | sum)\""; done | paste -sd,)
      rootfs="{\"type\": \"layers\", \"diff_ids\": [$ids]}"
      config=$(echo "{\"os\": \"linux\", \"architecture\": \"amd64\", \"config\": $settings, \"rootfs\": $rootfs}" | add config.v1+json)
      manifest=$(echo "{\"schemaVersion\": 2, \"config\": $config, \"layers\": [$layers]}" | add manifest.v1+json)
      echo "{\"schemaVersion\": 2, \"manifests\": [$manifest]}" > "$out/index.json"
      echo '{"imageLayoutVersion": "1.0.0"}' > "$out/oci-layout"
    '';

  # The lowest layer of all images: BusyBox, and the accounts.
  base = layer "base" ''
    mkdir -p etc root run usr/bin usr/lib usr/lib64 usr/local/bin var/log
    mkdir -m 1777 tmp
    ln -s usr/bin usr/lib usr/lib64 .
    ln -s ../run var/run
    cp ${busybox} usr/bin
    for name in $(${busybox} --list); do [ "$name" = busybox ] || ln -s busybox "usr/bin/$name"; done
    printf '%s\n' root:x:0:0::/root:/bin/sh www-data:x:33:33::/:/bin/sh postgres:x:999:999::/var/lib/postgresql:/bin/sh > etc/passwd
    printf '%s\n' root:x:0: www-data:x:33: video:x:44:postgres postgres:x:999: > etc/group
  '';

  # Creates a layer with `paths` from a Debian package, and with the shared libraries of that package's dependencies.
  packageLayer =
    package: paths: script:
    layer package ''
      take ${unpack package} --exclude={bitcode,gconv,perl*,libperl*,libLLVM*,libz3*,llvmjit*,security} \
        usr/lib64 usr/lib/x86_64-linux-gnu ${paths}
      ${script}
    '';

  # Like the official image, this one starts as root, and fills a new database through a temporary server that has no
  # TCP port.
  postgresEntrypoint = pkgs.writeText "entrypoint" ''
    #!/bin/sh -e
    [ "$1" = postgres ] || exec "$@"
    if [ "$(id -u)" = 0 ]; then
      mkdir -p /run/postgresql
      chown postgres:postgres "$PGDATA" /run/postgresql
      exec su -m postgres -s /bin/sh -- -e "$0" "$@"
    fi
    if [ ! -e "$PGDATA/PG_VERSION" ]; then
      [ -z "$POSTGRES_PASSWORD_FILE" ] || POSTGRES_PASSWORD=$(cat "$POSTGRES_PASSWORD_FILE")
      echo "''${POSTGRES_PASSWORD:-unused}" > /tmp/password
      initdb --pwfile=/tmp/password --auth=trust --encoding=UTF8
      echo "host all all all ''${POSTGRES_HOST_AUTH_METHOD:-scram-sha-256}" >> "$PGDATA/pg_hba.conf"
      echo "listen_addresses = '*'" >> "$PGDATA/postgresql.conf"
      pg_ctl -w -t 600 -o "-c listen_addresses=" start
      for file in /docker-entrypoint-initdb.d/*.sql; do [ ! -e "$file" ] || psql -U postgres -v ON_ERROR_STOP=1 -f "$file"; done
      pg_ctl -w -t 600 stop
    fi
    exec "$@"
  '';
  postgresLayer = packageLayer "postgresql-17" "usr/lib/postgresql usr/share/postgresql usr/share/zoneinfo" ''
    mkdir -p var/lib/postgresql/data
    install -D ${postgresEntrypoint} usr/local/bin/entrypoint
  '';
  postgres = layout "postgres" [ base postgresLayer ] {
    Entrypoint = [ "entrypoint" ];
    Cmd = [ "postgres" ];
    Env = [ "PATH=/usr/local/bin:/usr/lib/postgresql/17/bin:/usr/bin" "PGDATA=/var/lib/postgresql/data" ];
    Volumes."/var/lib/postgresql/data" = { };
    ExposedPorts."5432/tcp" = { };
    StopSignal = "SIGINT";
  };

  redisLayer = packageLayer "redis-server" "usr/bin/redis-{server,check-rdb,cli}" "";
  redis = layout "redis" [ base redisLayer ] {
    Cmd = [ "redis-server" "--protected-mode" "no" ];
    WorkingDir = "/data";
    Volumes."/data" = { };
    ExposedPorts."6379/tcp" = { };
  };

  nginxLayer = packageLayer "nginx" "usr/sbin/nginx" ''
    mkdir -p etc/nginx/conf.d var/lib/nginx var/log/nginx
    ln -s /dev/stdout var/log/nginx/access.log
    echo 'user www-data; events {} http { include conf.d/*.conf; }' > etc/nginx/nginx.conf
  '';
  nginx = layout "nginx" [ base nginxLayer ] {
    Cmd = [ "nginx" "-g" "daemon off;" ];
    ExposedPorts."80/tcp" = { };
    StopSignal = "SIGQUIT";
  };

  pythonLayer = packageLayer "python3.13" "usr/bin/python3.13 usr/lib/python3.13" "ln -s python3.13 usr/bin/python3";
  python = layout "python" [ base pythonLayer ] { Cmd = [ "python3" ]; };
}
