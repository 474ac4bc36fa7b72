{
  config = "echo port=80 | cmp -s - /etc/app.conf || echo port=80 >/etc/app.conf";
  mode = { run = "chmod 600 /etc/app.conf"; after = [ "config" ]; };
}
