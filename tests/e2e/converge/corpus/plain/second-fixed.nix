{
  user = "id app || useradd app";
  home = { run = "install -d -o app /srv/app"; after = [ "user" ]; };
}
