{
  directory = "mkdir -p /etc/app";
  config = "test -e /etc/app/conf || echo port=80 >/etc/app/conf";
}
