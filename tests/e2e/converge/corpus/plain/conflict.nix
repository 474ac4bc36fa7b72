{
  blue = "grep -qsx blue /etc/colour || echo blue >/etc/colour";
  green = "grep -qsx green /etc/colour || echo green >/etc/colour";
}
