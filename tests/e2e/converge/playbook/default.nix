{ ... }:
{
  ansible = { playbook = ./site.yml; extraVars.answer = 42; };
}
