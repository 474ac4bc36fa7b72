# The system tests of docs/getting-started/examples.md. `store vm examples` runs them all, and `-A NAME` one.
{
  empty = ./empty;
  openssh = ./openssh;
  desktop = ./desktop;
  subversion = ./subversion;
  trac = ./trac;
  proxy = ./proxy;
  quake3 = ./quake3;
  transmission = ./transmission;
  installation = ./installation;
  nfs = ./nfs;
  replication = ./replication;
  deb = ./deb;
}
