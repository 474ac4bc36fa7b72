{ ... }:
{
  puppet = { manifest = ./site.pp; hiera = ./hiera/hiera.yaml; };
}
