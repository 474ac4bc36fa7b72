# A test of the services in compose.yaml. Each service is a machine of the same name, and its container's
# command is that machine's job `main`. Run the test with `store vm`, or open a Python prompt with `store vm -i`.
{
  compose = ./compose.yaml;

  testScript = ''
    start_all()
    # This waits for the health check of each service that has one.
    for service in machines:
        service.wait_for_job("main")
  '';
}
