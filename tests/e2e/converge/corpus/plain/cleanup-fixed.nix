{
  download = "test -e /opt/app -o -e /tmp/app.txt || curl -sSfo /tmp/app.txt https://downloads.example/app.txt";
  install = { run = "test -e /opt/app || cp /tmp/app.txt /opt/app"; after = [ "download" ]; };
  cleanup = { run = "rm -f /tmp/app.txt"; after = [ "install" ]; };
}
