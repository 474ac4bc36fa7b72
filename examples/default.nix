# The twelve system tests that docs/getting-started/examples.md describes.
# `store vm examples` runs them all, and `store vm examples -A NAME` runs one.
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
