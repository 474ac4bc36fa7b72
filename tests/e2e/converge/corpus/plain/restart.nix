{
  package = "apt-get install -y memcached";
  config = {
    run = "grep -qx -- '-c 99' /etc/memcached.conf || echo '-c 99' >>/etc/memcached.conf; systemctl restart memcached";
    after = [ "package" ];
  };
}
