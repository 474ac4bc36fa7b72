# Checks that four HTTP clients reach impersonated names, on a Debian machine and in a container image. The mock
# services run in an image too. The test that runs this spec supplies ./images.nix.
{ pkgs, ... }:
let
  images = import ./images.nix { inherit pkgs; };
  inherit (images) base layer layout packageLayer;

  goClient = pkgs.runCommand "go-client" { nativeBuildInputs = [ pkgs.golang-go ]; } ''
    cat > main.go <<END
    package main
    import ("io"; "net/http"; "os")
    func main() { response, err := http.Get(os.Args[1]); if err != nil { panic(err) }; io.Copy(os.Stdout, response.Body) }
    END
    HOME=$PWD CGO_ENABLED=0 GOPROXY=off GOTOOLCHAIN=local go build -trimpath -o $out main.go
  '';
  # This image has no certificates of its own.
  clients = layout "clients" [
    base
    (packageLayer "curl" "usr/bin/curl" "")
    (packageLayer "nodejs" "usr/bin/node usr/share/nodejs" "")
    (packageLayer "python3-requests" "usr/bin/python3{,.13} usr/lib/python3{,.13}" "")
  ] { };
  pages = layer "pages" "mkdir pay mail; printf paid > pay/index.html; printf sent > mail/index.html";
in
{
  nodes.mocks = {
    image = layout "mocks" [ base pages ] { Cmd = [ "sh" "-c" "httpd -p 8080 -h /pay; httpd -f -p 9090 -h /mail" ]; };
    impersonate."pay.example.com" = 8080;
    impersonate."mail.example.com" = 9090;
  };
  nodes.debian.environment.systemPackages = [ pkgs.curl pkgs.nodejs pkgs.python3-requests ];
  nodes.image.image = clients;

  testScript = ''
    start_all()
    mocks.wait_for_open_port(9090)
    for machine in (debian, image):
        for client in (
            "curl -sSf",
            "python3 -c 'import requests, sys; print(requests.get(sys.argv[1]).text)'",
            "node -e 'require(process.argv[1].split(`:`)[0]).get(process.argv[1], r => r.pipe(process.stdout))'",
            "${goClient}",
        ):
            assert machine.succeed(f"{client} https://pay.example.com/").strip() == "paid"
        for url, page in (("https://mail", "sent"), ("http://mail", "sent"), ("http://pay", "paid")):
            assert machine.succeed(f"curl -sSf {url}.example.com/") == page
        machine.fail("curl -sSf https://mocks/")

    mocks.reboot()
    mocks.wait_for_open_port(9090)
    assert debian.succeed("curl -sSf https://mail.example.com/") == "sent"
  '';
}
