- hosts: web
  gather_facts: false
  tasks:
    - name: directory
      file: { path: /etc/app, state: directory }
    - name: config
      copy: { dest: /etc/app/conf, content: "port=80\n" }
