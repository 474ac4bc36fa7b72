- name: config
  template: { src: conf.j2, dest: /etc/app.conf }
  notify: changed
