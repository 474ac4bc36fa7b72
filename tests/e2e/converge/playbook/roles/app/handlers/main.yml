- name: note
  shell: echo handled >>/etc/handled
  listen: changed
