{
  directory = "mkdir -p /etc/app";
  config = { run = "test -e /etc/app/conf || echo port=80 >/etc/app/conf"; after = [ "directory" ]; };
}
