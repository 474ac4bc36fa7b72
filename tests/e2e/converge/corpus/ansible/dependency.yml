- hosts: web
  gather_facts: false
  tasks:
    - name: config
      copy: { dest: /etc/app/conf, content: "port=80\n" }
    - name: directory
      file: { path: /etc/app, state: directory }
