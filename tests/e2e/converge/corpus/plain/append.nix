{
  directory = "mkdir -p /etc/app";
  path = { run = "echo PATH=/opt/app >>/etc/app/env"; after = [ "directory" ]; };
  motd = "grep -q Welcome /etc/motd || echo Welcome >>/etc/motd";
}
